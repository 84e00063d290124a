"""Leases on this computer's memory, which hold among all the Fitrooms of one data folder.

Any number of models can hold a shared lease. A measurement holds the gate, through which every new
lease must pass, and waits for the others to end. These are file locks, so they end with a process.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.storage.locks import locked

LeaseKind = Literal["serving", "answering"]  # until it is stopped, or for one answer
WAITING = "Waiting for a measurement to finish"


class Lease:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(path, thread_local=False)
        self._lock.acquire()

    def close(self) -> None:
        self._lock.release()
        _remove(self._path)


class Leases:
    def __init__(self, locks: Path) -> None:
        self._folder = locks / "memory"
        self._gate = self._folder / "gate.lock"
        self._pause = self._folder / "pause"

    def share(self, kind: LeaseKind, task: Task) -> Lease:
        with self.gate(task):
            self.held()  # clears away those of killed processes
            return Lease(self._folder / f"{kind}-{uuid.uuid4().hex}.lease")

    @contextmanager
    def gate(self, task: Task) -> Iterator[None]:
        with locked(self._gate, task, WAITING):
            _remove(self._pause)  # a killed measurement's
            try:
                yield
            finally:
                _remove(self._pause)

    def is_measuring(self) -> bool:
        return self._folder.exists() and _is_locked(self._gate)

    def check_idle(self) -> None:
        """Refuse while any Fitroom of this data folder has a model loaded."""
        if self.is_measuring() or any(map(_is_locked, self._folder.glob("*.lease"))):
            message = (
                "Fitroom is running a model, here or in another window or terminal. Stop it first."
            )
            raise FitroomError("busy", message)

    def is_pause_wanted(self) -> bool:
        return self._pause.exists() and self.is_measuring()

    # These two are for the holder of the gate.

    def ask_servers_to_pause(self) -> None:
        self._pause.touch()

    def held(self) -> list[str]:
        """The kind of each shared lease."""
        kinds = []
        for path in self._folder.glob("*.lease"):
            if _is_locked(path):
                kinds.append(path.name.partition("-")[0])
            else:
                _remove(path)
        return kinds


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows refuses while another process has it open
        path.unlink()
