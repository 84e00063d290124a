import threading
from dataclasses import replace

import pytest

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Task
from fitroom.models.find import find_model
from fitroom.models.gguf import remote
from fitroom.models.gguf.header import read_header
from fitroom.models.gguf.shape import shape_of
from fitroom.models.shapes import known_shape, read_shape
from tests.rig.gguf_files import write_gguf
from tests.rig.hub import Fault

REPO = "someone/Model-GGUF"


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """A header that takes several requests."""
    metadata = {"llama.block_count": 1, "tokenizer.ggml.tokens": [f"w{n}" for n in range(40_000)]}
    tensors = [("blk.0.attn_q.weight", (4096, 4096), "Q8_0")]
    return write_gguf(tmp_path_factory.mktemp("wordy") / "m.gguf", "llama", metadata, tensors)


@pytest.fixture
def model(workspace, hub, wordy, monkeypatch):
    monkeypatch.setattr(remote, "_RETRY_POLICY", replace(remote._RETRY_POLICY, waits_s=(0, 0)))
    hub.add(REPO, "Model-Q8_0.gguf", wordy)
    return find_model(workspace, f"{REPO}:Q8_0", Task())


def test_a_header_is_read_by_range_once_and_then_known(workspace, hub, model, wordy):
    assert known_shape(workspace, model) is None
    hub.requests.clear()
    shape = read_shape(workspace, model, Task())
    assert shape == shape_of([read_header(wordy)])
    assert hub.bytes_served < 2 * read_header(wordy).data_offset
    assert [request.server for request in hub.requests].count("hub") == 1
    hub.close()
    assert read_shape(workspace, model, Task()) == known_shape(workspace, model) == shape


def test_a_replaced_file_is_read_again(workspace, hub, model, tiny):
    read_shape(workspace, model, Task())
    hub.add(REPO, "Model-Q8_0.gguf", tiny)
    assert read_shape(workspace, find_model(workspace, model.ref, Task()), Task()).mtp_layers


def test_a_damaged_cache_is_only_a_miss(workspace, model):
    shape = read_shape(workspace, model, Task())
    for entry in workspace.cache.glob("headers-*/*"):
        entry.write_bytes(bytes(entry.stat().st_size))
    assert read_shape(workspace, model, Task()) == shape


@pytest.mark.parametrize(
    "fault",
    [
        Fault("drop", after=100),
        Fault("status", status=503),
        Fault("status", status=403),  # a signed address that has expired
        Fault("page"),
        Fault("ignore_range"),
        Fault("late_range", after=7),
    ],
    ids=lambda fault: f"{fault.kind}-{fault.status}",
)
def test_it_outlasts_a_fault_in_the_middle(workspace, hub, model, wordy, fault):
    hub.faults.extend([Fault(""), fault])
    assert read_shape(workspace, model, Task()) == shape_of([read_header(wordy)])


def test_the_token_goes_to_the_hub_and_not_to_its_storage(workspace, hub, model, monkeypatch):
    hub.gated[REPO] = "secret"
    with pytest.raises(FitroomError, match="is gated"):
        read_shape(workspace, model, Task())
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert read_shape(workspace, model, Task()).vocab_size == 40_000
    stored = [request for request in hub.requests if request.server == "storage"]
    assert len(stored) > 1
    assert not any("Authorization" in request.headers for request in stored)


def test_without_the_hub_only_a_catalogue_model_has_a_shape(workspace, hub, model):
    hub.faults.extend([Fault("status", status=503)] * 6)
    assert read_shape(workspace, replace(model, geometry="9B"), Task()).approximate
    with pytest.raises(FitroomError, match="503"):
        read_shape(workspace, model, Task())


def test_a_truncated_upload_is_not_passed_off_as_approximate(workspace, hub, model, wordy):
    hub.add(REPO, "Model-Q8_0.gguf", wordy.read_bytes()[:-5000])
    cut = replace(find_model(workspace, model.ref, Task()), geometry="9B")
    with pytest.raises(FitroomError, match=r"Model-Q8_0\.gguf is incomplete"):
        read_shape(workspace, cut, Task())


def test_a_stalled_read_can_be_cancelled(workspace, hub, model):
    task = Task()
    hub.faults.append(Fault("stall", after=10))
    canceller = threading.Thread(target=lambda: hub.stalled.wait(30) and task.cancel.request())
    canceller.start()
    with pytest.raises(Cancelled):
        read_shape(workspace, model, task)
    canceller.join()


def test_the_starter_has_a_shape_before_it_is_converted(workspace, hub):
    shape = read_shape(workspace, find_model(workspace, "starter", Task()), Task())
    assert (shape.approximate, len(shape.layers), hub.requests) == (True, 30, [])
