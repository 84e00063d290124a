"""What every engine must do behind the same interface: start, list, stream, think, stop, fail."""

import os
import signal
from dataclasses import dataclass

import pytest

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.server import Phase
from fitroom.core.task import Task
from fitroom.engine_setup.commands import add_command
from fitroom.engines.remote.server import connect
from fitroom.launch.request import Request
from fitroom.launch.server_settings import Overrides
from fitroom.measuring.private_engine import temporary_server
from fitroom.net.chat_api.stream import ChatRequest, Written, stream_chat
from tests.fixtures.other_engines import FP8, REMOTE_KEY, plain_command
from tests.fixtures.serving import is_gone, prepare_launch, small_options

HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Subject:
    ref: str
    options: dict
    dialect: str
    foreign_pid: int | None = None  # of a server that was there before us


@pytest.fixture(params=["llama.cpp", "ollama", "remote", "vllm", "command"])
def target(request, tiny, monkeypatch):
    need = request.getfixturevalue
    if request.param == "llama.cpp":
        options = small_options(need("llama_server"))
        return Subject(str(tiny), options, "llama.cpp")
    if request.param == "ollama":
        options = small_options("ollama")
        return Subject(str(tiny), options, "ollama", need("ollama").process.pid)
    if request.param == "remote":
        monkeypatch.setenv("FITROOM_REMOTE_KEY", REMOTE_KEY)
        remote = need("remote")
        return Subject("far-away", {"engine": remote.url}, "llama.cpp", remote.process.pid)
    if request.param == "command":
        add_command(need("workspace"), plain_command(need("llama_server")), Task(), "plain")
        return Subject(str(tiny), {"engine": "plain", "context": 2048}, "llama.cpp")
    need("vllm")
    return Subject(FP8, {"engine": "vllm"}, "vllm")


def answer(endpoint, cancel=None, on_delta=lambda delta: None, **request):
    written = Written()
    asked = ChatRequest(HELLO, extra={"temperature": 0}, **request)
    for delta in stream_chat(endpoint, asked, cancel or Cancel()):
        written.add(delta)
        on_delta(delta)
    return written


def test_it_starts_lists_streams_thinks_and_stops(target, runtime):
    state = runtime.client.run(Request(target.ref, target.options), Task(), Overrides(port=0))
    endpoint = state.endpoint
    assert (state.phase, endpoint.dialect) == (Phase.READY, target.dialect)
    assert (state.pid is None) == (target.foreign_pid is not None)

    listed = connect(endpoint.api_url, endpoint.api_key, Cancel())
    assert endpoint.model in [model.id for model in listed.models]

    deltas = []
    thought = answer(endpoint, on_delta=deltas.append, thinking=True, max_tokens=30)
    assert thought.reasoning.strip() == "Let me think first."
    assert thought.content.strip().startswith("Counting: w1 w2")
    assert len([delta for delta in deltas if delta.content]) > 5
    assert (thought.finish_reason, thought.timings.tokens) == ("length", 30)
    assert thought.timings.decode_tps > 0 and thought.timings.ttft_ms > 0

    cancel = Cancel()
    with pytest.raises(Cancelled):
        answer(endpoint, cancel, lambda delta: delta.content and cancel.request())
    plain = answer(endpoint, thinking=False, max_tokens=8)
    assert (plain.reasoning, plain.content.strip()[:9]) == ("", "Counting:")

    runtime.client.stop(Task())
    assert is_gone(state.pid) if state.pid else not is_gone(target.foreign_pid)


def test_its_death_in_mid_answer_is_a_clear_failure(target, workspace):
    launch = prepare_launch(workspace, target.ref, target.options, Task())
    with pytest.raises(FitroomError) as failure, temporary_server(workspace, launch, Task()) as up:
        victims = [up.pid or target.foreign_pid]
        answer(up.endpoint, on_delta=lambda _: victims and os.kill(victims.pop(), signal.SIGKILL))
    assert failure.value.code in ("engine_killed", "engine_crashed", "stream_cut", "unreachable")
    assert failure.value.fix is not None
