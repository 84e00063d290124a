"""The header decides what a file is, and every label that is shown can be typed."""

import struct

import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.models.find import find_model, list_quants
from fitroom.models.gguf.header import read_header
from fitroom.models.library import pairing
from fitroom.models.library.collection import list_library
from tests.rig.gguf_files import write_gguf
from tests.rig.small_models import ARCHITECTURE, drafter_file, head_file, model_file, projector_file

REPO = "Maker/R-GGUF"


@pytest.mark.parametrize("architecture", ["dflash", "eagle3", "gemma4-assistant"])
def test_a_drafter_beside_a_quant_is_named_and_never_listed(workspace, publish, architecture):
    folder = publish(REPO, "R-Q4_K_M.gguf").parent
    publish(REPO, "R-Fast-q8_0.gguf", drafter_file, architecture=architecture)
    on_hub, on_disk = (list_quants(workspace, str(place), Task()) for place in (REPO, folder))
    assert ([model.quant for model in on_hub.models], len(on_disk.models)) == (["Q4_K_M"], 1)
    assert "R-Fast-q8_0.gguf" in on_hub.notes[0] and "1.gguf" in on_disk.notes[0]
    with pytest.raises(FitroomError, match="not a model that runs on its own"):
        find_model(workspace, f"{REPO}:Q8_0", Task())


def test_misleading_names_on_a_hub_yield_to_the_headers(workspace, hub, publish):
    publish(REPO, "Eagle-7B-Q4_0.gguf", rows=999)
    publish(REPO, "Eagle-7B-vision-f16.gguf", projector_file)
    publish(REPO, "Eagle-7B-MTP-Q8_0.gguf", head_file)
    hub.add(REPO, "Eagle-7B-F32.gguf.part1of2", b"half")
    repository = list_quants(workspace, REPO, Task())
    [model] = repository.models
    assert [file.name[9:-5] for file in model.needed(True)] == ["Q4_0", "MTP-Q8_0", "vision-f16"]
    assert "part1of2" in repository.notes[0]


def test_an_embedding_model_gets_no_star_and_no_speed(fitroom, publish, workspace):
    publish(REPO, "R-Q8_0.gguf", extra={f"{ARCHITECTURE}.pooling_type": 3})
    table = fitroom("fit", REPO, "--json").json
    [row] = table["quants"]
    assert (row["embedding"], row["recommended"], row["plan"]["decode_tps"]) == (True, False, None)
    assert "embedding model" in table["reason"]
    write_gguf(workspace.models_folder() / "e.gguf", "nomic-bert-moe", {}, [("w", (32, 2), "F32")])
    assert list_library(workspace, Task()).entries[0].embeds


def test_each_label_is_the_publishers_and_can_be_typed(workspace, publish):
    labels = [
        "IQ4_XS-3.97bpw",
        "IQ4_XS-4.19bpw",
        "Q3_K_S-2.7bpw",
        "Q4_K_P",
        "Q4_K",
        "Q2_0",
        "IQ4_KSS",
    ]
    for label in labels:
        publish(REPO, f"R-{label}.gguf")
    assert {model.quant for model in list_quants(workspace, REPO, Task()).models} == set(labels)
    earlier = {"R-IQ4_XS-3.97bpw": "IQ4_XS-3.97bpw", "Q3_K_S": "Q3_K_S-2.7bpw"}
    for typed, label in ({label.lower(): label for label in labels} | earlier).items():
        assert find_model(workspace, f"{REPO}:{typed}", Task()).quant == label


@pytest.mark.parametrize(("size_bytes", "named"), [(4608, "Q2_0"), (4352, "type 42")])
def test_q2_0_is_told_from_a_forks_type_of_the_same_number(tmp_path, size_bytes, named):
    rows = (
        struct.pack("<Q1sIQIQ", 1, b"ab"[n : n + 1], 1, 16_384, 42, n * size_bytes) for n in (0, 1)
    )
    header = b"GGUF" + struct.pack("<IQQ", 3, 2, 0) + b"".join(rows)
    (tmp_path / "m.gguf").write_bytes(header.ljust(96, b"\0") + bytes(2 * size_bytes))
    tensors = read_header(tmp_path / "m.gguf").tensors
    assert [(tensor.type, tensor.size_bytes) for tensor in tensors] == [(named, size_bytes)] * 2


@pytest.mark.parametrize("folder", ["{}", "all"], ids=["a folder each", "one folder"])
@pytest.mark.parametrize("base", [{}, {"general.base_model.0.name": "Rock"}], ids=["own", "tuned"])
def test_pairing_sets_each_model_beside_only_a_few_projectors(workspace, monkeypatch, folder, base):
    for n in range(40):
        place = workspace.models_folder() / folder.format(n)
        model_file(place / f"M{n}-Q4_0.gguf", f"Rock {n:02}", extra=base)
        projector_file(place / f"mmproj-M{n}-F16.gguf", f"Rock {n:02}")
    compared, score = [], pairing.match_score
    monkeypatch.setattr(pairing, "match_score", lambda *pair: compared.append(1) or score(*pair))
    entries = list_library(workspace, Task()).entries
    assert all(e.model.projector.name == f"mmproj-{e.model.name}-F16.gguf" for e in entries)
    assert len(entries) == 40 and len(compared) <= 3 * 40
