import os
import sys
import threading

import psutil
import pynvml
import pytest

from fitroom.core.machine import Gpu
from fitroom.hardware import linux, nvidia
from fitroom.hardware.devices import join
from fitroom.hardware.ratings import shares_ram, with_ratings
from fitroom.hardware.readings import process_memory_mib, read_hardware
from fitroom.hardware.scan import scan_hardware
from tests.fixtures.windows import on_every_system

pytestmark = on_every_system

MIB = 1 << 20


def test_a_machine_without_a_gpu_is_normal(fitroom, rig):
    machine = fitroom("scan", "--json").json
    assert 1 <= machine["cpu"]["cores"] <= psutil.cpu_count()
    assert 0 < machine["ram_free_mib"] <= machine["ram_mib"]
    assert 0.5 < machine["ram_gbps"] < 2000
    assert machine["disk_free_mib"] > 0
    assert machine["notes"] == []


def test_nvml_gives_memory_bandwidth_and_driver(cards):
    cards("3060")
    (card,) = scan_hardware().gpus
    assert (card.id, card.vram_mib, card.free_mib) == ("CUDA0", 12288, 11688)
    assert (round(card.gbps), card.driver, card.compute_capability) == (360, "580.65.06", 8.6)


def test_the_engines_list_is_joined_by_name(cards, fitroom, llama_server):
    cards("igpu", "3060")
    integrated, card = fitroom("scan", "--json", "--engine", llama_server).json["gpus"]
    assert (integrated["id"], integrated["unified"], integrated["uuid"]) == ("Vulkan0", True, None)
    assert (card["id"], card["name"]) == ("Vulkan1", "NVIDIA GeForce RTX 3060")
    assert (card["free_mib"], round(card["gbps"]), card["unified"]) == (11688, 360, False)


def test_a_card_that_the_engine_does_not_list_is_named(cards):
    cards("3060")
    machine = scan_hardware(listed=())
    assert machine.gpus == ()
    assert "does not see the NVIDIA GeForce RTX 3060" in machine.notes[0]


def test_readings_follow_the_card(cards):
    state = cards("3060")
    gpus = scan_hardware().gpus
    (state / "0.1").write_text(str(3000 * MIB))
    (reading,) = read_hardware(gpus).gpus
    assert (reading.used_mib, reading.total_mib, reading.celsius) == (3000, 12288, None)
    assert process_memory_mib(os.getpid()) > 10


def test_a_mismatched_driver_is_a_note(monkeypatch):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(nvidia, "_initialise", mismatch)
    assert "version mismatch" in scan_hardware().notes[0]


def test_a_hanging_driver_does_not_hang_the_scan(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(nvidia, "_initialise", released.wait)
    monkeypatch.setattr(nvidia, "PATIENCE_SECONDS", 0.05)
    try:
        for _ in range(2):
            assert "no answer" in scan_hardware().notes[0]
    finally:
        released.set()


def test_twin_cards_are_told_apart_by_how_full_they_are():
    def card(backend, name, free, uuid=None):
        return Gpu("NVIDIA GeForce RTX 3090", backend, 24576, free, id=name, uuid=uuid)

    known = [card("cuda", "CUDA0", 20000, "GPU-busy"), card("cuda", "CUDA1", 24200, "GPU-idle")]
    listed = [card("cuda", "CUDA0", 23900), card("cuda", "CUDA1", 19700)]
    joined, unseen = join([*listed, card("vulkan", "Vulkan0", 24000)], known)
    assert [(gpu.id, gpu.uuid) for gpu in joined] == [("CUDA0", "GPU-idle"), ("CUDA1", "GPU-busy")]
    assert unseen == []


@pytest.mark.parametrize(
    ("name", "vram_mib", "gbps", "unified"),
    [
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", 24560, 960, False),
        ("Radeon RX7900XT", 20464, 800, False),
        ("AMD Radeon RX 6700S", 8176, None, False),
        ("Intel(R) Arc(TM) A770 Graphics (DG2)", 16288, 560, False),
        ("Intel(R) Arc(TM) Graphics", 16000, None, True),
        ("Intel(R) Iris(R) Xe Graphics", 8000, None, True),
        ("AMD Radeon(TM) 780M", 8000, None, True),
        ("Radeon 8060S Graphics (RADV GFX1151)", 98304, 256, True),
        ("Apple M1 Max", 49152, 400, True),
        ("NVIDIA GB10", 122000, 273, True),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 16376, 576, False),
        ("NVIDIA GeForce RTX 3060", 8192, 240, False),
    ],
)
def test_a_name_gives_bandwidth_and_kind(name, vram_mib, gbps, unified):
    gpu = Gpu(name, "vulkan", vram_mib, vram_mib)
    assert (with_ratings(gpu).gbps, shares_ram(gpu)) == (gbps, unified)


@pytest.fixture
def linux_files(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("reads Linux's own files")
    monkeypatch.setattr(linux, "ROOT", tmp_path)

    def write(files, under=""):
        for name, content in files.items():
            (tmp_path / under / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / under / name).write_text(f"{content}\n")

    return write


def test_a_container_limits_cores_and_memory(linux_files):
    linux_files({"proc/self/cgroup": "0::/box/inner"})
    limits = {
        "cpu.max": "50000 100000",
        "memory.max": 900 * MIB,
        "memory.stat": f"anon {800 * MIB}",
    }
    linux_files(limits, "sys/fs/cgroup/box")
    assert linux.cpu().cores == 1
    assert linux.memory_bytes() == (900 * MIB, 100 * MIB)


def test_amd_and_intel_are_found_before_any_engine(linux_files):
    radeon = {"vendor": "0x1002", "device": "0x744c", "revision": "0xc8", "gpu_busy_percent": 7}
    radeon |= {"mem_info_vram_total": 24560 * MIB, "mem_info_vram_used": 560 * MIB}
    linux_files(radeon | {"hwmon/hwmon2/temp1_input": 61000}, "sys/class/drm/renderD128/device")
    linux_files({"vendor": "0x8086", "device": "0x4680"}, "sys/class/drm/renderD129/device")
    linux_files({"usr/share/libdrm/amdgpu.ids": "744C,\tC8,\tAMD Radeon RX 7900 XTX"})
    linux_files(
        {"usr/share/misc/pci.ids": "8086  Intel\n\t0001  x\n\t4680  GT1 [UHD Graphics 770]"}
    )
    card, integrated = scan_hardware().gpus
    assert (card.name, card.free_mib, card.gbps) == ("AMD Radeon RX 7900 XTX", 24000, 960)
    assert (integrated.name, integrated.unified) == ("Intel UHD Graphics 770", True)
    reading = read_hardware([card]).gpus[0]
    assert (reading.used_mib, reading.load_percent, reading.celsius) == (560, 7, 61)


@pytest.mark.parametrize(
    ("generation", "width", "expected"),
    [(1, 8, 8), (1, 4, 4), (1, 2, 16), (4, 1, 1), (4, 4, 4), (4, 16, 16)],
)
def test_the_link_is_as_wide_as_the_slot_though_the_card_is_idle(
    cards, monkeypatch, generation, width, expected
):
    cards("3060")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrPcieLinkGeneration", lambda card: generation)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrPcieLinkWidth", lambda card: width)
    (card,) = scan_hardware().gpus
    assert (card.pcie_generation, card.pcie_width, card.pcie_max_width) == (4, expected, 16)
    assert card.driver_cuda == "13.0"


def test_a_radeons_link_is_its_slots(linux_files, tmp_path):
    slot, card = "sys/devices/pci0/slot", "sys/devices/pci0/slot/card"
    linux_files({"max_link_width": 4, "max_link_speed": "8.0 GT/s PCIe"}, slot)
    linux_files({"vendor": "0x1002", "max_link_width": 16, "max_link_speed": "16.0 GT/s"}, card)
    (node := tmp_path / "sys/class/drm/renderD128").mkdir(parents=True)
    (node / "device").symlink_to(tmp_path / card)
    assert [(gpu.pcie_generation, gpu.pcie_max_width) for gpu in linux.gpus()] == [(3, 4)]


def test_a_lost_card_is_not_taken_for_one_that_shares_ram(cards, monkeypatch):
    def lost(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    cards("3060")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lost)
    machine = scan_hardware()
    assert machine.gpus == () and "is lost" in machine.notes[0]
