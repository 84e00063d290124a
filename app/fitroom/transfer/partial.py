"""An unfinished download: `NAME.part`, and a note of which file those bytes are the start of."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fitroom.domain.errors import FitroomError
from fitroom.domain.task import Progress, Task

# Windows cannot rename a file that is open, and an antivirus opens each one as it is closed.
_WAITS_FOR_A_SCANNER_S = (0.1, 0.4, 1, 2, 4) if sys.platform == "win32" else ()


@dataclass(frozen=True)
class Identity:
    sha256: str | None = None
    size_bytes: int | None = None
    etag: str | None = None  # tells versions apart where no checksum is known


class Partial:
    def __init__(self, target: Path) -> None:
        self.target = target
        self.path = target.with_name(f"{target.name}.part")
        self.note = target.with_name(f"{target.name}.part.json")
        # Beside the file, because two data folders may share one models folder.
        self.lock = target.with_name(f".{target.name}.lock")

    @property
    def size_bytes(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def identity(self) -> Identity | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self.note.read_bytes(), type=Identity)
        return None

    def describe(self, identity: Identity) -> None:
        if identity != self.identity():
            self.note.write_bytes(msgspec.json.encode(identity))

    def finish(self) -> None:
        for wait_s in _WAITS_FOR_A_SCANNER_S:
            try:
                self.path.replace(self.target)
                break
            except PermissionError:
                time.sleep(wait_s)
        else:
            self.path.replace(self.target)
        self.note.unlink(missing_ok=True)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self.note.unlink(missing_ok=True)

    @contextmanager
    def held(self, task: Task | None) -> Iterator[None]:
        """Keep other processes off this file. Wait for them if there is a task; else refuse."""
        from filelock import FileLock, Timeout

        self.lock.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.lock)
        busy = f"Another Fitroom is downloading {self.target.name}"
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2, poll_interval=0.02)
            except Timeout:
                if task is None:
                    message = f"{self.target.name} is being downloaded. Pause or stop that first."
                    raise FitroomError("busy", message) from None
                task.cancel.check()
                total = (self.identity() or Identity()).size_bytes
                task.report(Progress(busy, self.size_bytes, total, 0))
        try:
            yield
        finally:
            lock.release()
