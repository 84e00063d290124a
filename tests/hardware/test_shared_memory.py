"""GPUs that share the computer's memory, or have a part of it set aside."""

import json
from dataclasses import replace

import pytest

from fitroom.core.engine import Capabilities
from fitroom.core.machine import Gpu
from fitroom.engines.llama_cpp.identity import NOT_INSTALLED
from fitroom.engines.llama_cpp.probe import read_gpus
from fitroom.engines.llama_cpp.selection import unseen_cards
from fitroom.hardware import nvidia
from fitroom.hardware.machine_file import machine_from
from fitroom.hardware.scan import scan_hardware
from fitroom.hardware.system import system

GIB = 1024
STRIX = "AMD Radeon(TM) 8060S Graphics"


def listing(name, uma, mib):
    return read_gpus(
        f"ggml_vulkan: 0 = {name} (its driver) | uma: {uma} | fp16: 1\n"
        f"  Vulkan0: {name} ({mib} MiB, {mib - 200} MiB free)\n"
    )


@pytest.fixture
def computer(monkeypatch):
    def build(ram_gib, *gpus):
        monkeypatch.setattr(nvidia, "cards", tuple)
        monkeypatch.setattr(system, "gpus", lambda: gpus)
        monkeypatch.setattr(system, "memory_bytes", lambda: (ram_gib << 30, (ram_gib - 4) << 30))

    return build


def known(name, mib):
    return Gpu(name, "vulkan", mib, mib, set_aside_mib=mib)


@pytest.mark.parametrize(
    ("name", "uma"),
    [("Intel(R) Arc(TM) B390 GPU", 1), ("Intel(R) Arc(TM) B990 GPU", 1), ("Intel(R) Graphics", 0)],
)
def test_the_engines_word_beats_the_name(computer, name, uma):
    computer(32, known(name, 2 * GIB))
    listed = listing(name, uma, 18 * GIB)
    machine = scan_hardware(listed)
    assert [(gpu.unified, gpu.set_aside_mib) for gpu in machine.gpus] == [(bool(uma), 0)]
    assert machine.gpus[0].free_mib > 2 * GIB or not uma
    engine = replace(NOT_INSTALLED, capabilities=Capabilities(gpus=listed))
    assert not machine.notes and not unseen_cards(engine)


def test_a_card_is_not_taken_for_the_integrated_gpu_beside_it(computer):
    integrated, card = "Intel(R) UHD Graphics 770", "Intel(R) Arc(TM) A770 Graphics"
    computer(32, known(integrated, 128), known(card, 16 * GIB))
    assert "does not see the Intel(R) Arc" in scan_hardware(listing(integrated, 1, 16000)).notes[0]


@pytest.mark.parametrize(("aside_gib", "ram_gib"), [(96, 31), (64, 63), (8, 23)])
def test_set_aside_memory_is_not_part_of_ram(computer, aside_gib, ram_gib):
    computer(ram_gib, known(STRIX, aside_gib * GIB))
    (before,) = scan_hardware().gpus
    total_mib = aside_gib * GIB + ram_gib * GIB // 2  # Vulkan adds half of the RAM
    (gpu,) = scan_hardware(listing(STRIX, 1, total_mib)).gpus
    assert (before.free_mib, gpu.free_mib) == (aside_gib * GIB, total_mib - 200)
    assert gpu.taken_from_ram_mib(aside_gib * GIB + 500) == 500


def test_a_37_gb_model_runs_in_a_strix_halos_set_aside_memory(fitroom, tmp_path):
    gpu = {"name": STRIX, "backend": "vulkan", "vram_mib": 96 * GIB}
    facts = {"cpu": {"name": "Ryzen AI Max+ 395", "cores": 16}, "ram_mib": 31 * GIB, "gpus": [gpu]}
    assert machine_from(facts).gpus[0].unified
    (file := tmp_path / "strix.json").write_text(json.dumps(facts))
    model = "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:Q8_0"
    plan = fitroom("plan", model, "--machine", file, "--json").json
    assert plan["verdict"] == "gpu" and plan["devices"][0]["weights_mib"] > 31 * GIB
    assert plan["load_mode"] == "none"  # a mapped file would be dragged through the smaller RAM
