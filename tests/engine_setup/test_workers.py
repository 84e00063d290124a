"""Two real RPC workers on loopback."""

import os
import queue
import signal
import socket
import struct
import threading
from contextlib import contextmanager, suppress

import pytest

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.options import LaunchOptions
from fitroom.core.task import Task
from fitroom.engine_setup.workers import serve_worker
from fitroom.engines.llama_cpp import rpc
from fitroom.engines.llama_cpp.selection import current_engine
from fitroom.measuring.private_engine import temporary_server
from tests.engines.test_contract import answer
from tests.fixtures.serving import prepare_launch, small_options


@contextmanager
def worker(workspace, llama_server):
    """Yields a queue that gets a Worker each time that it becomes ready."""
    ready, task = queue.Queue(), Task()
    options = LaunchOptions(**small_options(llama_server))

    def serve():
        with suppress(Cancelled):
            serve_worker(workspace, "127.0.0.1", 0, options, task, ready.put)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield ready
    finally:
        task.cancel.request()
        thread.join()


def test_a_model_answers_from_two_workers_until_one_is_lost(
    workspace, llama_server, tiny, monkeypatch
):
    monkeypatch.setattr(rpc, "_ANSWER_AGAIN_S", 0.5)
    with worker(workspace, llama_server) as one, worker(workspace, llama_server) as two:
        first, second = one.get(timeout=60), two.get(timeout=60)
        options = small_options(llama_server, rpc=(first.address, second.address))
        launch = prepare_launch(workspace, str(tiny), options, Task())
        assert [(d.id, d.weights_mib > 0) for d in launch.plan.devices] == [
            ("RPC0", True),
            ("RPC1", True),
        ]
        with pytest.raises(FitroomError) as loss, temporary_server(workspace, launch, Task()) as up:
            assert answer(up.endpoint, max_tokens=12).content.strip().startswith("Counting: w1")
            lines = [line for line in up.log.text.splitlines() if "model buffer size" in line]
            assert all(any(address in line for line in lines) for address in options["rpc"]), lines
            # They serve only our server now, and its replacement must still be planned.
            assert len(current_engine(workspace, launch.options, Task()).capabilities.gpus) == 2
            victims = [second.pid]
            answer(
                up.endpoint, on_delta=lambda _: victims and os.kill(victims.pop(), signal.SIGKILL)
            )
        assert loss.value.code == "worker_lost"
        assert two.get(timeout=60).address == second.address  # it was started again


def test_a_worker_that_is_not_there(workspace, llama_server, nowhere):
    address = nowhere.removeprefix("http://")
    with pytest.raises(FitroomError, match=f"{address} cannot be reached") as failure:
        current_engine(workspace, LaunchOptions(engine=str(llama_server), rpc=(address,)), Task())
    assert failure.value.code == "worker_unreachable"


def test_a_worker_of_another_build(workspace, llama_server):
    """Only one build with RPC can be had here, so this one merely greets with another version."""

    def greet(listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client, client.makefile("rb") as stream:
                    if head := stream.read(9):
                        size = len(stream.read(struct.unpack("<xQ", head)[0])) + 4
                        client.sendall(struct.pack("<Q", size) + b"\x03".ljust(size, b"\0"))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, args=(listener,), daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(FitroomError, match=r"same llama\.cpp build") as failure:
            current_engine(
                workspace, LaunchOptions(engine=str(llama_server), rpc=(address,)), Task()
            )
        with suppress(OSError):  # Windows refuses, and ends the wait at the close instead
            listener.shutdown(socket.SHUT_RDWR)
    assert failure.value.code == "worker_mismatch"
    assert "version mismatch" in failure.value.detail or "handshake failed" in failure.value.detail


@pytest.mark.parametrize(
    "given", ["box", "box:0", "box:99999", "-x:1", "[::1]:5", "a:1,a:1", "a:1," * 17]
)
def test_a_bad_address_is_refused_before_anything_is_contacted(given):
    with pytest.raises(FitroomError) as refusal:
        rpc.worker_addresses([given])
    assert refusal.value.code == "bad_address"


def test_the_address_must_be_named_and_the_warning_comes_first(fitroom, workspace, b9222):
    assert "--host" in fitroom("worker", status=2).stderr
    told = []
    with pytest.raises(FitroomError, match="built without RPC"):
        serve_worker(
            workspace,
            "127.0.0.1",
            0,
            LaunchOptions(engine=str(b9222)),
            Task(tell=told.append),
            print,
        )
    assert "no authentication" in told[0]
