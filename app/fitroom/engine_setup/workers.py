"""Lends this computer's memory to a llama.cpp on another, and checks such workers from there."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.machine import Gpu
from fitroom.core.options import LaunchOptions
from fitroom.core.task import Progress, Task
from fitroom.engines.llama_cpp.probe import broken_engine
from fitroom.engines.llama_cpp.rpc import split_address
from fitroom.engines.llama_cpp.selection import ensure_engine
from fitroom.engines.registry import backend_for
from fitroom.hardware.scan import scan_hardware
from fitroom.net.ports import free_port, is_free
from fitroom.process.log import EngineLog
from fitroom.process.supervised import SupervisedProcess
from fitroom.storage.workspace import Workspace

DEFAULT_PORT = 50052
WARNING = (
    "A worker has no authentication and no encryption. Anyone who can reach its address can use "
    "this computer's memory, see what is computed there, and may be able to run code on it. "
    "Use it only on a network that you trust, and never on the internet."
)
_START_S = 120
_STEADY_S = 5  # a worker that exits sooner than this, three times in a row, is not restarted
_MAX_QUICK_ENDS = 3


@dataclass(frozen=True)
class Worker:
    address: str
    pid: int
    build: int | None


def worker_devices(workspace: Workspace, addresses: Sequence[str], task: Task) -> tuple[Gpu, ...]:
    """Connect to the workers, and return the devices that they offer."""
    engine = ensure_engine(workspace, LaunchOptions(rpc=tuple(addresses)), task)
    if not engine.capabilities.rpc:
        raise _no_rpc(engine.name)
    return tuple(gpu for gpu in engine.capabilities.gpus or () if gpu.backend == "rpc")


def serve_worker(
    workspace: Workspace,
    host: str,
    port: int,
    options: LaunchOptions,
    task: Task,
    on_ready: Callable[[Worker], object],
) -> None:
    """Run an RPC worker until cancelled.

    The RPC server can die with its client, and is then started again.
    """
    split_address(f"{host}:{port or DEFAULT_PORT}")
    port = port or free_port(host)
    if not is_free(port, host):
        raise FitroomError("port_taken", f"Port {port} is taken. Choose another with --port.")
    task.tell(f"Warning: {WARNING}")
    if "rpc" not in backend_for(workspace, options.engine).options:
        message = f"A worker needs llama.cpp, and cannot be run with “{options.engine}”."
        raise FitroomError("unsupported_engine", message)
    engine = ensure_engine(workspace, options, task, needs_rpc=True)
    if engine.rpc_server is None:
        raise _no_rpc(engine.name)
    threads = options.threads or scan_hardware().cpu.cores
    flags = ("--host", host, "--port", str(port), "--threads", str(threads), *options.raw_flags)
    quick_ends = 0
    while True:
        process = SupervisedProcess(
            [*engine.rpc_server, *flags], EngineLog(), {"LLAMA_CACHE": str(workspace.cache)}
        )
        began = time.monotonic()
        try:
            _wait_until_listening(process, port, task)
            on_ready(Worker(f"{host}:{port}", process.pid, engine.capabilities.build))
            status = _wait_for_exit(process, task)
        finally:
            process.stop()
        quick_ends = quick_ends + 1 if time.monotonic() - began < _STEADY_S else 0
        if quick_ends >= _MAX_QUICK_ENDS:
            raise broken_engine(process.argv[0], status, process.log.text)
        task.tell(f"The RPC server ended (status {status}), so it is started again.")


def _wait_until_listening(process: SupervisedProcess, port: int, task: Task) -> None:
    task.report(Progress("Starting the RPC server"))
    deadline = time.monotonic() + _START_S
    while not process.listens_on(port):
        status = process.exit_status()
        if status is not None:
            raise broken_engine(process.argv[0], status, process.log.text)
        if time.monotonic() > deadline:
            raise FitroomError("engine_timeout", "The RPC server did not start.", Fix.RETRY)
        task.cancel.sleep(0.05)


def _wait_for_exit(process: SupervisedProcess, task: Task) -> int:
    while True:
        status = process.exit_status()
        if status is not None:
            return status
        task.cancel.sleep(0.2)


def _no_rpc(name: str) -> FitroomError:
    message = f"The engine {name} was built without RPC. `fitroom engine install` gets one with it."
    return FitroomError("no_rpc", message, Fix.UPDATE_ENGINE)
