"""Finds the service of a data folder, or starts it. An older one is asked to make way."""

import re
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fitroom import __version__
from fitroom.client.connection import Connection, ServiceLost
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.task import Progress, Task
from fitroom.process.programs import own_command, start_detached
from fitroom.service import protocol
from fitroom.service.address import Address, is_running, read_address
from fitroom.storage.files import is_full
from fitroom.storage.workspace import Workspace

_POLL_S = 0.01
_PATIENCE_S = 2  # After this long, the wait is reported.
_LONGEST_WAIT_S = 180  # A service that is ending may first save a long prompt.
_LONGEST_WITHOUT_ADDRESS_S = 20
# glibc gives each thread a heap that never shrinks. Engines get their client's variables, not this.
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}


class ServiceProcess:
    """A service that this client has started. It may lose the race against another client's."""

    def __init__(self, workspace: Workspace) -> None:
        self.address: Address | None = None
        argv = (*own_command(), "--home", str(workspace.home), "--service")
        self._process = start_detached(
            argv, _ONE_HEAP, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._thread = threading.Thread(target=self._follow, name="service-reaper", daemon=True)
        self._thread.start()

    @property
    def exit_status(self) -> int | None:
        return self._process.returncode

    def let_go(self) -> None:
        """Until this, the service stays even though it has no client."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _follow(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            self.address = Address.from_line(output.readline())
        self._process.wait()


@dataclass
class Reached:
    connection: Connection
    address: Address
    process: ServiceProcess | None = None
    # What an older service kept open in the background, which is for this client to open again.
    inherited: list[Any] = field(default_factory=list)


@contextmanager
def reaching_service(workspace: Workspace, task: Task, start: bool) -> Iterator[Reached | None]:
    """Give a connection to a service of this version, or None if none runs and none is wanted.

    A service that was started for the block stays until the block ends.
    """
    inherited: list[Any] = []
    reached = connect_to_any_version(workspace, task, start)
    while reached and reached.connection.version != __version__:
        with closing(reached.connection):
            _let_go(reached)
            inherited += _retire(reached, task)
        _wait_until_gone(workspace, reached.address, task)
        reached = connect_to_any_version(workspace, task, start or bool(inherited))
    try:
        if reached:
            reached.inherited = inherited
        yield reached
    finally:
        _let_go(reached)


def connect_to_any_version(workspace: Workspace, task: Task, start: bool) -> Reached | None:
    process: ServiceProcess | None = None
    began_at = time.monotonic()
    try:
        while True:
            own_address = process and process.address
            is_starting = process is not None and process.exit_status is None
            # Asking takes the lock for a moment, which could make a starting service give up.
            is_there = is_starting or is_running(workspace)
            address = own_address or (read_address(workspace) if is_there else None)
            if address and (own_address or not is_starting):
                with suppress(ServiceLost):
                    return Reached(Connection(address, task.cancel), address, process)
            if not is_there:
                if not start:
                    return None
                _check_exit(process, workspace)
                process = ServiceProcess(workspace)
            _wait_a_moment(time.monotonic() - began_at, workspace, task)
    except BaseException:
        if process:
            process.let_go()
        raise


def newer_version(version: str) -> FitroomError:
    message = (
        f"Fitroom has been updated to version {version}, and this is still {__version__}. "
        "Close it and start it again."
    )
    return FitroomError("other_version", message)


def _let_go(reached: Reached | None) -> None:
    if reached and reached.process:
        reached.process.let_go()


def _check_exit(process: ServiceProcess | None, workspace: Workspace) -> None:
    """A service that ends with status 0 has only lost a race."""
    if process is None:
        return
    process.let_go()
    if process.exit_status:
        message = (
            f"Fitroom's service could not start (status {process.exit_status}). "
            f"The cause is in the log, in {workspace.logs}."
        )
        raise FitroomError("service_failed", message, Fix.RETRY)


def _wait_a_moment(waited_s: float, workspace: Workspace, task: Task) -> None:
    if waited_s > _LONGEST_WITHOUT_ADDRESS_S and is_full(workspace.locks):
        message = "The disk is full, so Fitroom's service cannot be found. Free some space."
        raise FitroomError("disk_full", message)
    if waited_s > _LONGEST_WAIT_S:
        raise FitroomError("unreachable", "Fitroom's service does not answer.", Fix.RETRY)
    if waited_s > _PATIENCE_S:
        task.report(Progress("Waiting for Fitroom's service"))
    task.cancel.sleep(_POLL_S if waited_s < _PATIENCE_S else 10 * _POLL_S)


def _retire(reached: Reached, task: Task) -> list[Any]:
    theirs = reached.connection.version
    if _numbers(theirs) > _numbers(__version__):
        raise newer_version(theirs)
    task.tell(
        f"Fitroom's service is still version {theirs}. It restarts as {__version__} once it has "
        "finished its answers."
    )
    task.report(Progress("Waiting for the older service to be idle"))
    reached.connection.begin(protocol.Retire(__version__))
    try:
        return list(reached.connection.result(task))
    except ServiceLost:  # Another client has retired it.
        return []


def _wait_until_gone(workspace: Workspace, address: Address, task: Task) -> None:
    began_at = time.monotonic()
    while is_running(workspace) and read_address(workspace) in (None, address):
        _wait_a_moment(time.monotonic() - began_at, workspace, task)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
