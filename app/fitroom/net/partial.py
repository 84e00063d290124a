"""An unfinished download: `NAME.part`, and a note of which file those bytes are the start of."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from fitroom.core.errors import FitroomError
from fitroom.core.task import Progress, Task
from fitroom.storage.files import replace_file
from fitroom.storage.locks import locked


@dataclass(frozen=True)
class Identity:
    """What identifies one version of a remote file."""

    sha256: str | None = None
    size_bytes: int | None = None
    etag: str | None = None  # tells versions apart where no checksum is known


class Partial:
    def __init__(self, target: Path) -> None:
        self.target = target
        self.path = target.with_name(f"{target.name}.part")
        self.note = target.with_name(f"{target.name}.part.json")
        # The lock is beside the file, because two data folders may share one models folder.
        self.lock = target.with_name(f".{target.name}.lock")

    @property
    def size_bytes(self) -> int:
        try:
            return self.path.stat().st_size
        except OSError:
            return 0

    def identity(self) -> Identity | None:
        """Return what the note says, or None if it is missing or unreadable."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self.note.read_bytes(), type=Identity)
        return None

    def save_identity(self, identity: Identity) -> None:
        if identity != self.identity():
            self.note.write_bytes(msgspec.json.encode(identity))

    def finish(self) -> None:
        replace_file(self.path, self.target)
        self.note.unlink(missing_ok=True)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self.note.unlink(missing_ok=True)

    def held(self, task: Task | None) -> AbstractContextManager[None]:
        """Lock the file against other processes.

        If another process holds it, wait when there is a task, and raise an error otherwise.
        """

        def waiting(progress: Progress) -> None:
            if task is None:
                message = f"{self.target.name} is being downloaded. Pause or stop that first."
                raise FitroomError("busy", message)
            total = (self.identity() or Identity()).size_bytes
            task.report(Progress(progress.step, self.size_bytes, total, 0))

        step = f"Another Fitroom is downloading {self.target.name}"
        return locked(self.lock, replace(task or Task(), report=waiting), step)
