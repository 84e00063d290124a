"""Other computers' memory, shared through llama.cpp's RPC: their addresses and their devices."""

import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fitroom.core.cancel import Cancel
from fitroom.core.engine import Engine
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.machine import Gpu
from fitroom.engines.llama_cpp.probe import read_gpus
from fitroom.process.programs import run_tool

MAX_WORKERS = 16  # llama.cpp's own limit
_CONNECT_S = 3
_ANSWER_S = 15
_ANSWER_AGAIN_S = 3
_SILENT = "worker_busy"
# A worker serves one client at a time, so it cannot be asked while our own server is using it.
_last_seen: dict[tuple[str, ...], tuple[Gpu, ...]] = {}


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"([A-Za-z0-9][\w.-]{0,252}):(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[2]) < 65_536:
        message = (
            f"“{address[:80]}” is not a worker's address. Give HOST:PORT, such as "
            "192.168.1.20:50052; llama.cpp's RPC does not take IPv6."
        )
        raise FitroomError("bad_address", message)
    return found[1], int(found[2])


def worker_addresses(given: Iterable[str]) -> tuple[str, ...]:
    """Split comma-separated lists into addresses, and check each of them."""
    addresses = tuple(address for text in given for address in text.split(","))
    if len(addresses) > MAX_WORKERS:
        raise FitroomError("bad_address", f"llama.cpp takes at most {MAX_WORKERS} workers.")
    for address in addresses:
        split_address(address)
        if addresses.count(address) > 1:
            raise FitroomError("bad_address", f"The worker {address} is given twice.")
    return addresses


def with_workers(engine: Engine, given: Sequence[str], cancel: Cancel) -> Engine:
    """Add the workers' devices to the engine's own. Where it has no RPC, the plan warns."""
    addresses = worker_addresses(given)
    if not addresses or not engine.capabilities.rpc:
        return engine
    known = _last_seen.get(addresses)
    try:
        devices = _devices(engine, addresses, cancel, _ANSWER_AGAIN_S if known else _ANSWER_S)
    except FitroomError as error:
        if known is None or error.code != _SILENT:
            raise
        devices = known
    _last_seen[addresses] = devices
    gpus = (*(engine.capabilities.gpus or ()), *devices)
    return replace(engine, capabilities=replace(engine.capabilities, gpus=gpus))


def _devices(
    engine: Engine, addresses: Sequence[str], cancel: Cancel, timeout_s: float
) -> tuple[Gpu, ...]:
    for address in addresses:
        cancel.check()
        _check_reachable(address)
    argv = [*engine.server, "--rpc", ",".join(addresses), "--list-devices"]
    try:
        done = run_tool(argv, cancel, timeout_s)
    except FitroomError as error:
        if error.code != "engine_timeout":
            raise
        raise _silent(" or ".join(addresses)) from error
    gpus = tuple(gpu for gpu in read_gpus(done.stdout + done.stderr) if gpu.backend == "rpc")
    missing = [a for a in addresses if not any(a in f"{gpu.id} {gpu.name}" for gpu in gpus)]
    if missing:
        named = [address for address in missing if address in done.stderr] or missing
        build = f"b{engine.capabilities.build}" if engine.capabilities.build else "this one"
        message = (
            f"{' or '.join(named)} answers, but not as a worker of this engine's build. Both ends "
            f"must run the same llama.cpp build ({build}); `fitroom worker` prints its own."
        )
        detail = "\n".join(done.stderr.strip().splitlines()[:3])
        raise FitroomError("worker_mismatch", message, Fix.UPDATE_ENGINE, detail)
    return gpus


def _check_reachable(address: str) -> None:
    try:
        socket.create_connection(split_address(address), _CONNECT_S).close()
    except TimeoutError as error:
        raise _silent(address) from error
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "not a host's name"
        message = (
            f"The worker {address} cannot be reached ({cause}). "
            "Check that `fitroom worker` is running there, on that address."
        )
        raise FitroomError("worker_unreachable", message, Fix.RETRY) from error


def _silent(who: str) -> FitroomError:
    message = (
        f"The worker {who} does not answer. It may be off, behind a firewall, or busy: "
        "a worker serves one engine at a time."
    )
    return FitroomError(_SILENT, message, Fix.RETRY)
