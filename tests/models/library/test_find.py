import json
import os
import shutil

import pytest

from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.models.find import find_model, is_source, list_quants, search_hub
from fitroom.models.hub.endpoint import Hub, HubSettings
from fitroom.models.library.pull import pull
from tests.rig.canned import CannedServer
from tests.rig.hub import Fault
from tests.rig.small_models import drafter_file, head_file, model_file, projector_file, shard_files

pytestmark = pytest.mark.usefixtures("hurried")
REPO = "Maker/Pebble-GGUF"


def refusal(workspace, ref):
    with pytest.raises(FitroomError) as caught:
        find_model(workspace, ref, Task())
    return caught.value


def test_companions_and_other_files_are_never_quants(workspace, publish):
    publish(REPO, "Pebble-Q4_K_M.gguf")
    publish(REPO, "mtp-Pebble-Q4_0.gguf", head_file)
    publish(REPO, "dflash-Pebble-Q8_0.gguf", drafter_file)
    publish(REPO, "mmproj-F16.gguf", projector_file)
    publish(REPO, "Pebble-imatrix.gguf", extra={"general.type": "imatrix"})
    publish(REPO, "imatrix_unsloth.gguf_file")
    repository = list_quants(workspace, REPO, Task())
    (model,) = repository.models
    assert (model.ref, model.name) == (f"{REPO}:Q4_K_M", "Pebble")
    assert (model.mtp_head.name, model.projector.name) == (
        "mtp-Pebble-Q4_0.gguf",
        "mmproj-F16.gguf",
    )
    assert (repository.live, repository.licence) == (True, "apache-2.0")
    assert repository.card_url == f"https://huggingface.co/{REPO}"


def test_three_shards_in_a_subfolder_are_one_row_and_one_download(workspace, hub, tmp_path):
    for path in shard_files(tmp_path, "Pebble-Q8_0"):
        hub.add(REPO, f"Q8_0/{path.name}", path)
    (model,) = list_quants(workspace, REPO, Task()).models
    seen = []
    pulled = pull(workspace, model, Task(report=seen.append))
    assert [file.path.name[-19:-5] for file in pulled.files] == [
        f"0000{n}-of-00003" for n in (1, 2, 3)
    ]
    assert {progress.total for progress in seen} == {model.size_bytes} == {hub.bytes_served}
    assert [progress.done for progress in seen] == sorted(progress.done for progress in seen)
    assert find_model(workspace, str(pulled.files[2].path), Task()).path == pulled.path


def test_a_missing_shard_is_named_on_the_hub_and_on_disk(workspace, hub, publish, tmp_path):
    first, second, third = shard_files(tmp_path / "here", "Pebble-Q8_0")
    second.unlink()
    publish(REPO, "Pebble-Q4_0.gguf")
    for path in (first, third):
        hub.add(REPO, f"Q8_0/{path.name}", path)
    repository = list_quants(workspace, REPO, Task())
    assert [model.quant for model in repository.models] == ["Q4_0"]
    assert second.name in repository.notes[0]
    for ref in (f"{REPO}:Q8_0", str(first)):
        error = refusal(workspace, ref)
        assert (error.code, second.name in error.message) == ("missing_shard", True)


def test_an_address_in_any_case_names_its_file(workspace, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    publish(REPO, "Pebble-Q8_0.gguf")
    address = f"  https://huggingface.co/{REPO}/blob/main/Pebble-Q8_0.gguf?download=true\n".upper()
    assert list_quants(workspace, address, Task()).chosen == f"{REPO}:Q8_0"
    assert find_model(workspace, f"{REPO}:q4_0".lower(), Task()).ref == f"{REPO}:Q4_0"


def test_a_named_commit_is_kept_apart_from_main(workspace, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    pinned = f"{REPO}@{hub.commit(REPO)}:Q4_0"
    model = pull(workspace, find_model(workspace, pinned, Task()), Task())
    assert (model.ref, "@" in model.path.parent.name) == (pinned, True)
    assert refusal(workspace, f"{REPO}@nowhere:Q4_0").code == "unknown_revision"


@pytest.mark.parametrize("metadata", ["tree", "none", "only_tree"])
def test_a_mirror_that_leaves_out_sizes_still_gives_a_verified_file(
    workspace, hub, publish, metadata, monkeypatch
):
    original, hub.metadata = publish(REPO, "Pebble-Q4_0.gguf"), metadata
    monkeypatch.delenv("HF_ENDPOINT")
    workspace.settings.update(HubSettings, endpoint=f"{hub.url}/")
    hub.faults.append(Fault("corrupt", 1000))
    model = find_model(workspace, REPO, Task())
    assert (model.size_bytes, bool(model.files[0].sha256)) == (original.stat().st_size, True)
    assert pull(workspace, model, Task()).path.read_bytes() == original.read_bytes()
    hub.close()
    assert list_quants(workspace, REPO, Task()).models[0].path
    assert find_model(workspace, f"{REPO}:Q4_0", Task()).path


def test_a_mirror_may_leave_out_fields_and_serve_the_files_itself(workspace, monkeypatch):
    siblings = [
        {"rfilename": "Pebble-Q4_0.gguf", "size": 3, "lfs": {"oid": "a" * 64}},
        {"rfilename": "Pebble-Q8_0.gguf"},
    ]
    answers = {
        f"/api/models/{REPO}": (200, {}, json.dumps({"siblings": siblings}).encode()),
        f"/{REPO}/resolve/main/Pebble-Q8_0.gguf": (200, {"ETag": f'"{"b" * 64}"'}, b"12345"),
    }
    with CannedServer(lambda r: answers.get(r.path.partition("?")[0], (404, {}, b""))) as mirror:
        monkeypatch.setenv("HF_ENDPOINT", mirror.root)
        files = [model.files[0] for model in list_quants(workspace, REPO, Task()).models]
    assert [(file.size_bytes, file.sha256) for file in files] == [(3, "a" * 64), (5, "b" * 64)]


@pytest.mark.parametrize(
    "name",
    ["../out-Q8_0.gguf", "/abs-Q8_0.gguf", "a\\..\\b-Q8_0.gguf", "C:x-Q8_0.gguf", "nul.gguf"],
)
def test_a_name_that_would_leave_the_folder_is_left_out(workspace, publish, name):
    publish(REPO, name)
    assert "unsafe" in refusal(workspace, REPO).message
    publish(REPO, "Pebble-Q4_0.gguf")
    repository = list_quants(workspace, REPO, Task())
    assert [model.quant for model in repository.models] == ["Q4_0"]
    assert "unsafe" in repository.notes[0]


def test_bad_names_each_get_their_own_message(workspace, hub, publish, tmp_path):
    publish(REPO, "Pebble-Q4_0.gguf")
    publish(REPO, "Pebble-Q8_0.gguf")
    hub.add("Maker/Weights", "model.safetensors", b"x")
    whole = model_file(tmp_path / "whole.gguf").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[:-100])
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "empty").mkdir()
    expected = {
        "Maker/Nothing:Q4_0": "unknown_repository",
        "Maker/Weights": "no_gguf",
        f"{REPO}:Q9": "unknown_quant",
        REPO: "quant_needed",
        "pebble": "unknown_model",
        "": "unknown_model",
        "x" * 5000: "too_long",
        "a\0b/c": "missing_file",
        "models/none.gguf": "missing_file",
        tmp_path / "cut.gguf": "truncated_gguf",
        tmp_path / "page.gguf": "not_gguf",
        tmp_path / "empty": "no_gguf",
        projector_file(tmp_path / "eyes.gguf"): "not_a_model",
    }
    assert {ref: refusal(workspace, str(ref)).code for ref in expected} == expected
    assert "Q4_0, Q8_0" in refusal(workspace, f"{REPO}:Q9").message
    hub.api_faults.append(Fault("page"))
    assert refusal(workspace, "Maker/Other").code == "bad_answer"
    hub.close()
    assert refusal(workspace, "Maker/Other").code == "offline"


def test_a_downloaded_model_needs_neither_the_network_nor_the_cache(workspace, hub, publish):
    publish(REPO, "Pebble-UD-Q4_K_M.gguf")
    path = pull(workspace, find_model(workspace, REPO, Task()), Task()).path
    hub.requests.clear()
    assert find_model(workspace, f"{REPO}:ud-q4_k_m", Task()).path == path
    assert not hub.requests
    hub.close()
    shutil.rmtree(workspace.cache)
    assert find_model(workspace, f"{REPO}:Q4_K_M", Task()).path == path
    assert "Cannot reach" in list_quants(workspace, REPO, Task()).notes[0]
    os.utime(path, (1, 1))  # as after a restore from a backup
    assert pull(workspace, find_model(workspace, f"{REPO}:UD-Q4_K_M", Task()), Task()).path == path


def test_offline_the_catalogue_lists_but_cannot_download(workspace, hub):
    hub.close()
    ref = "unsloth/qwen3.6-35b-a3b-mtp-gguf"
    repository = list_quants(workspace, ref, Task())
    assert (len(repository.models), repository.live) == (22, False)
    assert refusal(workspace, ref).code == "quant_needed"
    model = find_model(workspace, f"{ref}:Q4_K_M", Task())
    with pytest.raises(FitroomError, match="Cannot reach"):
        pull(workspace, model, Task())


def test_the_live_listing_wins_over_the_catalogue_and_keeps_its_knowledge(workspace, publish):
    ref = "unsloth/Qwen3.6-35B-A3B-MTP-GGUF"
    path = publish(ref, "Qwen3.6-35B-A3B-UD-Q4_K_M.gguf")
    (model,) = list_quants(workspace, ref, Task()).models
    assert (model.size_bytes, model.kl_mean) == (path.stat().st_size, 0.013818)


def test_search_waits_out_a_429_and_sends_no_telemetry(workspace, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    publish("Maker/Rock-GGUF", "Rock-Q4_0.gguf")
    hub.api_faults.append(Fault("status", status=429, headers={"Retry-After": "30"}))
    assert search_hub(workspace, " pebble  maker ", Task()) == (REPO,)
    assert len(hub.requests) == 2
    assert "filter=gguf" in hub.requests[-1].path
    assert hub.requests[-1].headers["User-Agent"].startswith("fitroom/")
    assert [is_source(workspace, text) for text in ("pebble 9b", REPO, "starter")] == [0, 1, 1]


def test_a_token_opens_a_gated_repository_and_goes_nowhere_else(workspace, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    hub.gated[REPO] = "hf_secret"
    with pytest.raises(FitroomError, match="gated"):
        pull(workspace, find_model(workspace, REPO, Task()), Task())
    workspace.secrets.set("hub_token", " hf_secret\n")
    assert pull(workspace, find_model(workspace, REPO, Task()), Task()).path
    assert {r.server for r in hub.requests if "Authorization" in r.headers} == {"hub"}
    assert Hub(hub.url, "hf_secret").headers_for(hub.storage_url) == {}


def test_the_header_decides_about_mtp_whatever_the_name_says(workspace, publish, tmp_path):
    named = model_file(tmp_path / "a" / "Qwen3.6-35B-A3B-MTP-Q4_0.gguf")
    plain = model_file(tmp_path / "b" / "Qwen3.6-35B-A3B-Q4_0.gguf", mtp=True)
    for path, has_head in ((named, False), (plain, True)):
        told = []
        assert find_model(workspace, str(path), Task(tell=told.append)).mtp_expected == has_head
        assert any("MTP-GGUF has one" in notice for notice in told) != has_head
        repo = f"Maker/{path.stem}"
        publish(repo, path.name, mtp=has_head)
        pull(workspace, find_model(workspace, repo, Task()), Task(tell=told.append))
        assert len(told) == (0 if has_head else 2)


def test_a_folder_pairs_by_headers_and_survives_a_bad_file(workspace, tmp_path):
    folder = tmp_path / "张 三"
    model_file(folder / "Pebble-Q4_0.gguf")
    model_file(folder / "sub" / "Rock-Q4_0.GGUF", "Rock", width=128)
    projector_file(folder / "mmproj-F16.gguf", "Rock", width=128)
    projector_file(folder / "sub" / "eyes.gguf")
    head_file(folder / "sub" / "drafter.gguf")
    (folder / "broken.gguf").write_bytes(b"GGUF")
    repository = list_quants(workspace, f'"{folder}"', Task())
    assert [
        (m.quant, m.projector.name, m.mtp_head and m.mtp_head.name) for m in repository.models
    ] == [
        ("Pebble Q4_0", "eyes.gguf", "drafter.gguf"),
        ("Rock Q4_0", "mmproj-F16.gguf", None),
    ]
    assert "broken.gguf" in repository.notes[0]
    assert find_model(workspace, f"{folder}:rock q4_0", Task()).ref == repository.models[1].ref
