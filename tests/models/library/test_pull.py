import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.model import ModelFile
from fitroom.core.task import Answer, Task
from fitroom.models import starter
from fitroom.models.find import find_model, list_quants
from fitroom.models.library.collection import list_library
from fitroom.models.library.downloads import DownloadQueue
from fitroom.models.library.pull import pull
from fitroom.net import disk
from fitroom.storage.workspace import FolderSettings
from tests.rig.hub import Fault
from tests.rig.small_models import head_file, model_file, projector_file

pytestmark = pytest.mark.usefixtures("hurried")
REPO = "Maker/Pebble-GGUF"


def find(workspace, quant="Q4_0", repo=REPO, **options):
    return find_model(workspace, f"{repo}:{quant}", Task(), **options)


def until(queue, condition):
    met = threading.Event()
    unsubscribe = queue.state.subscribe(lambda state: condition(state) and met.set())
    assert condition(queue.state.value) or met.wait(60), queue.state.value
    unsubscribe()
    return queue.state.value


def states(state):
    return [download.state for download in state.downloads]


def test_the_first_download_shows_size_folder_and_room_and_can_change_the_folder(
    workspace, publish, tmp_path
):
    publish(REPO, "Pebble-Q4_0.gguf", rows=3000)
    publish(REPO, "Pebble-Q8_0.gguf")
    answers, texts = [Answer("download"), Answer("change", tmp_path / "big disk")], []
    task = Task(ask=lambda question: texts.append(question.text) or answers.pop())
    assert pull(workspace, find(workspace), task).path.is_relative_to(tmp_path / "big disk")
    assert all(words in texts[0] for words in ("204 kB", str(workspace.home / "models"), "B free"))
    assert "big disk" in texts[1]
    pull(workspace, find(workspace, "Q8_0"), task)
    assert len(texts) == 2


def test_the_head_always_comes_along_and_the_projector_on_request(workspace, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    publish(REPO, "mtp-Pebble-Q4_0.gguf", head_file)
    projector = publish(REPO, "mmproj-F16.gguf", projector_file)
    model = pull(workspace, find(workspace), Task())
    assert (model.mtp_head.path.exists(), model.projector.path) == (True, None)
    hub.bytes_served = 0
    assert pull(workspace, find(workspace), Task(), vision=True).projector.path.exists()
    assert hub.bytes_served == projector.stat().st_size


def test_a_copy_elsewhere_is_used_by_its_checksum_and_never_by_its_name(
    workspace, hub, publish, tmp_path
):
    theirs = tmp_path / "user" / ".lmstudio" / "models" / "Maker" / "Pebble-GGUF"
    first = publish(REPO, "Pebble-Q4_0.gguf", name="A")
    second = publish("Maker/Pebble-MTP-GGUF", "Pebble-Q4_0.gguf", name="B")
    assert first.stat().st_size == second.stat().st_size
    theirs.mkdir(parents=True)
    shutil.copy(first, theirs / "Pebble-Q4_0.gguf")
    list_library(workspace, Task())
    assert "seems to be here already" in list_quants(workspace, REPO, Task()).notes[0]
    assert pull(workspace, find(workspace), Task()).path == theirs / "Pebble-Q4_0.gguf"
    assert hub.bytes_served == 0
    other = pull(workspace, find(workspace, repo="Maker/Pebble-MTP-GGUF"), Task())
    assert other.path.read_bytes() == second.read_bytes()


def test_another_programs_file_is_never_overwritten(workspace, publish, tmp_path):
    publish(REPO, "Pebble-Q4_0.gguf")
    workspace.settings.update(FolderSettings, models=str(tmp_path / "shared"))
    theirs = model_file(tmp_path / "shared" / REPO / "Pebble-Q4_0.gguf", "Older")
    with pytest.raises(FitroomError, match="will not be overwritten"):
        pull(workspace, find(workspace), Task())
    assert b"Older" in theirs.read_bytes()


def test_a_replaced_file_stays_in_use_until_it_is_pulled_again(workspace, publish):
    old = publish(REPO, "Pebble-Q4_0.gguf")
    path = pull(workspace, find(workspace), Task()).path
    new = publish(REPO, "Pebble-Q4_0.gguf")
    repository = list_quants(workspace, REPO, Task())
    assert "has replaced Q4_0" in repository.notes[0]
    assert repository.models[0].path == pull(workspace, find(workspace), Task()).path == path
    assert path.read_bytes() == old.read_bytes()
    assert (
        pull(workspace, find(workspace, fresh=True), Task()).path.read_bytes() == new.read_bytes()
    )


def test_a_file_replaced_between_listing_and_download_is_listed_again(workspace, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    stale = find(workspace)
    new = publish(REPO, "Pebble-Q4_0.gguf")
    assert pull(workspace, stale, Task()).path.read_bytes() == new.read_bytes()


def safetensors(tensors):
    table, data = {}, b""
    for name, values in tensors.items():
        halves = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        offsets = [len(data), len(data) + len(halves)]
        table[name], data = {"shape": values.shape, "data_offsets": offsets}, data + halves
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_the_starter_is_converted_from_its_publishers_files(workspace, hub, monkeypatch):
    rows = np.repeat(np.arange(4, dtype=np.float32), 32).reshape(4, 32)
    sizes = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size")
    others = ("max_position_embeddings", "intermediate_size", "bos_token_id", "eos_token_id")
    vocabulary = {"vocab": {"b": 1, "a": 0}, "merges": [["a", "b"]]}
    published = {
        "config.json": dict.fromkeys((*sizes, *others, "rms_norm_eps", "rope_theta"), 1),
        "tokenizer.json": {"model": vocabulary, "added_tokens": []},
        "tokenizer_config.json": {"chat_template": "{{ messages }}"},
    }
    contents = {name: json.dumps(value).encode() for name, value in published.items()}
    contents["model.safetensors"] = safetensors({"model.layers.0.self_attn.q_proj.weight": rows})
    files = {name: hub.add(starter.REPO, name, content) for name, content in contents.items()}
    sources = [ModelFile(name, f.size, f.sha256, starter.REPO, "main") for name, f in files.items()]
    monkeypatch.setattr(starter, "SOURCES", tuple(sources))
    own = workspace.models_folder() / starter.REPO / "model.safetensors"
    own.parent.mkdir(parents=True)
    own.write_bytes(b"the user's fine-tune")
    path = pull(workspace, find_model(workspace, "Starter", Task()), Task()).path
    (tensor,) = gguf.GGUFReader(path).tensors
    assert tensor.name == "blk.0.attn_q.weight"
    assert gguf.dequantize(tensor.data, tensor.tensor_type)[:, 0].round().tolist() == [0, 2, 1, 3]
    assert {file for file in path.parent.iterdir() if file.suffix != ".lock"} == {path, own}
    assert own.read_bytes() == b"the user's fine-tune"
    hub.close()
    assert find_model(workspace, "starter", Task()).path == path
    assert [entry.model.ref for entry in list_library(workspace, Task()).entries] == ["starter"]


@pytest.fixture
def stalled(runtime, hub, publish):
    """A queue whose first download hangs at 100 kB, with a second one waiting."""
    for quant in ("Q4_0", "Q5_0", "Q8_0"):
        publish(REPO, f"Pebble-{quant}.gguf", rows=3000)
    hub.faults.append(Fault("stall", 100_000))
    for quant in ("Q4_0", "Q5_0"):
        runtime.downloads.add(find(runtime.workspace, quant))
    hub.stalled.wait()
    assert states(runtime.downloads.state.value) == ["running", "queued"]
    return runtime.downloads


def test_pausing_lets_the_next_one_go_and_resuming_carries_on(stalled, hub):
    stalled.pause(f"{REPO}:Q4_0")
    (paused,) = until(stalled, lambda state: state.finished).downloads
    assert paused.state == "paused"
    hub.bytes_served = 0
    stalled.resume(paused.model.ref)
    assert until(stalled, lambda state: not state.downloads).finished[-1] == paused.model.ref
    assert hub.bytes_served == paused.progress.total - paused.progress.done


def test_cancelling_deletes_the_partial_file(stalled, workspace):
    stalled.cancel(f"{REPO}:Q4_0")
    until(stalled, lambda state: not state.downloads)
    assert [path.name for path in workspace.models_folder().rglob("Pebble-Q*")] == [
        "Pebble-Q5_0.gguf"
    ]
    assert not list_library(workspace, Task()).partial


def test_the_queue_survives_a_restart(stalled, workspace):
    stalled.pause(f"{REPO}:Q5_0")
    stalled.close()
    again = DownloadQueue(workspace)
    again.resume_saved()
    state = until(again, lambda state: state.finished)
    assert (state.finished, states(state)) == ((f"{REPO}:Q4_0",), ["paused"])


def test_run_goes_ahead_of_the_queue(stalled, workspace):
    assert stalled.fetch(find(workspace, "Q8_0"), Task()).path.exists()
    assert states(stalled.state.value) == ["running", "queued"]


def test_cancelling_run_pauses_its_download(runtime, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    hub.faults.append(Fault("stall", 1000))
    task = Task()
    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(runtime.downloads.fetch, find(runtime.workspace), task)
        hub.stalled.wait()
        task.cancel.request()
        assert isinstance(fetching.exception(60), Cancelled)
    until(runtime.downloads, lambda state: states(state) == ["paused"])


def test_pressing_run_again_takes_over_the_download(runtime, hub, publish):
    publish(REPO, "Pebble-Q4_0.gguf")
    hub.faults.append(Fault("stall", 1000))
    first, model = Task(), find(runtime.workspace)
    with ThreadPoolExecutor() as pool:
        pool.submit(runtime.downloads.fetch, model, first)
        hub.stalled.wait()
        first.cancel.request()
        assert runtime.downloads.fetch(model, Task()).path.exists()


def test_a_full_disk_pauses_with_the_reason_and_the_queue_survives(runtime, publish, monkeypatch):
    workspace, queue = runtime.workspace, runtime.downloads
    with monkeypatch.context() as patch:
        patch.setattr(disk, "free_bytes", lambda _: 1000)
        for quant in ("Q4_0", "Q8_0"):
            publish(REPO, f"Pebble-{quant}.gguf")
            queue.add(find(workspace, quant))
        until(queue, lambda state: states(state) == ["paused", "paused"])
    again = DownloadQueue(workspace)
    again.refresh()
    for download in again.state.value.downloads:
        assert "Not enough disk space" in download.reason
        again.resume(download.model.ref)
    until(again, lambda state: len(state.finished) == 2)
