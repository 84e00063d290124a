import json

import pytest

from fitroom.core.errors import FitroomError
from fitroom.hardware.machine import load_machine

TEXT = """{"cpu": {"name": "Core i5 // 12400F,]", "cores": 6}, "ram_mib": 49152,
 "gpus": [{"name": "RTX 3060", "backend": "cuda", "vram_mib": 12288}]}"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "machine.json").write_bytes(text.encode(encoding))
        return load_machine(tmp_path / "machine.json")

    return load


def test_what_is_left_out_is_filled_in(load):
    machine = load(TEXT)
    (card,) = machine.gpus
    assert (machine.cpu.name, machine.ram_free_mib) == ("Core i5 // 12400F,]", 45056)
    assert (card.id, card.free_mib, card.gbps, card.unified) == ("CUDA0", 11688, 360, False)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT.replace("\n", "\r\n"), "utf-8-sig"),
        (TEXT, "utf-16"),
        (TEXT, "utf-16-le"),
        (TEXT.replace("ram_mib", "RAM_MiB").replace("cuda", "CUDA"), "utf-8"),
        (TEXT.replace("49152,", '"49152", // 48 GiB').replace("}]}", "},],}"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, text, encoding):
    assert load(text, encoding) == load(TEXT)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT[:-1], "line 2"),
        (TEXT.replace("49152", "48"), "`ram_mib` is 48"),
        (TEXT.replace("12288", '"12 GB"'), r"gpus\[0\].vram_mib"),
        (TEXT.replace("12288", '12288, "gbps": NaN'), "gbps` is nan"),
        (TEXT.replace("cuda", "opencl"), "one of cuda"),
        (TEXT.replace('"cores": 6', '"cores": 6, "Cores": 8'), "`cores` twice"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "needs an object"),
        (" " * 2_000_000, "limit of 1 MB"),
    ],
    ids=range(9),
)
def test_a_wrong_file_names_the_cause(load, text, cause):
    with pytest.raises(FitroomError, match=cause):
        load(text)


def test_a_misspelt_key_is_pointed_out(load):
    assert "'free_mb'" in load(TEXT.replace("12288", '12288, "free_mb": 9000')).notes[0]


def test_a_scan_is_a_machine_file(load, fitroom, cards):
    cards("3060")
    scanned = fitroom("scan", "--json").json
    machine = load(json.dumps(scanned))
    assert (machine.ram_gbps, machine.gpus[0].free_mib) == (scanned["ram_gbps"], 11688)
    assert machine.notes == ()


def test_presets_have_names():
    assert [gpu.id for gpu in load_machine("Two-RTX-3090").gpus] == ["CUDA0", "CUDA1"]
    assert load_machine("mac-32gb").gpus[0].unified
    with pytest.raises(FitroomError, match="presets are rtx-3060"):
        load_machine("rtx-9999")
