import shutil

import pytest

from tests.rig.quants import publish, write_quants

REPO = "someone/Stand-in-GGUF"


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    return write_quants(tmp_path_factory.mktemp("quants"), count=3, vocabulary=2000)


def test_json_has_a_usable_model_and_a_plan_for_each_quant(fitroom, hub, quants):
    publish(hub, REPO, quants)
    options = ("--machine", "rtx-3060", "--ctx", "8192", "--mtp", "2", "--depth", "4000", "--json")
    rows = fitroom("fit", REPO, *options).json["quants"]
    assert [(row["files"], row["bytes"]) for row in rows] == [
        ([path.name], path.stat().st_size) for path in quants
    ]
    (best,) = (row for row in rows if row["recommended"])
    assert (best["plan"]["context"], best["plan"]["mtp_draft"]) == (8192, 2)
    assert fitroom("plan", best["model"], *options).json.items() >= best["plan"].items()


def test_a_folder_is_shown_as_a_table_with_its_bad_files_named(fitroom, hub, tmp_path, tiny):
    shutil.copy(tiny, tmp_path)
    (tmp_path / "cut-Q8_0.gguf").write_bytes(tiny.read_bytes()[:100_000])
    done = fitroom("fit", tmp_path, "--machine", "rtx-3060")
    assert "Fits on the GPU" in done.stdout
    assert f"Recommended: {tmp_path / tiny.name}" in done.stdout
    assert "cut-Q8_0.gguf is incomplete" in done.stderr


def test_a_repository_with_nothing_readable_is_a_failure(fitroom, hub):
    hub.add(REPO, "Stand-in-Q4_K_M.gguf", b"GGUF\3\0\0\0" + b"\xff" * 64)
    done = fitroom("fit", REPO, "--machine", "rtx-3060", "--json", status=1)
    assert done.json["error"]["code"] == "bad_gguf"
