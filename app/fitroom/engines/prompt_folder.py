"""The folder of saved prompts, and the rules for what an engine may write into it.

Any process can clear the folder, whether or not an engine runs. Clearing also changes a stamp. A
request notes the stamp when it begins, and its prompt is saved only while the stamp is the same.
So what an engine held at the time of a clearing is never written afterwards.
"""

import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from fitroom.storage.files import replace_file
from fitroom.storage.locks import locked

_LATE_START_S = 2  # An engine notices within a second that a client has gone.


class Sender(StrEnum):
    """Who sent a prompt. The value is part of a saved prompt's name."""

    PROGRAM = "program"  # Another program, such as an agent, through a public port.
    CHAT = "chat"  # A chat in the store, which the user may delete.
    UNSAVED = "unsaved"  # A conversation that is said not to be saved.


@dataclass(frozen=True)
class Origin:
    sender: Sender
    stamp: str  # The folder's stamp for that sender when the prompt was sent.


@dataclass(frozen=True)
class PromptFolder:
    """Where an engine may keep the prompts that it has read, from one start to the next."""

    path: Path
    locks: Path  # The stamps lie here, so that they outlive the cache.
    limit_bytes: Callable[[], int]  # It is asked at each saving, as the user may switch that off.

    def origin(self, sender: Sender) -> Origin:
        """Return the origin of a prompt that is sent now."""
        try:
            return Origin(sender, self._stamp_path(sender).read_text(encoding="ascii"))
        except FileNotFoundError:
            return Origin(sender, "")
        except (OSError, ValueError):
            return Origin(Sender.UNSAVED, "")

    def may_save(self, origins: frozenset[Origin]) -> bool:
        return bool(origins) and all(
            each.sender is not Sender.UNSAVED and each == self.origin(each.sender)
            for each in origins
        )

    def keep(self, draft: Path, name: str, origins: frozenset[Origin]) -> bool:
        """Give a written prompt its name, unless the folder was cleared in the meantime."""
        with locked(self.locks / "prompts.lock"):
            is_allowed = self.may_save(origins)
            if is_allowed:
                replace_file(draft, self.path / name)
            return is_allowed

    def clear(self, only_chats: bool = False) -> None:
        """Delete the saved prompts, and keep running engines from saving what they hold now."""
        senders = [Sender.CHAT] if only_chats else [Sender.CHAT, Sender.PROGRAM]
        with locked(self.locks / "prompts.lock"):
            for sender in senders:
                self._change_stamp(sender)
            for path, _ in self._newest_first():
                if not (only_chats and sender_of(path) is Sender.PROGRAM):
                    path.unlink(missing_ok=True)

    def saved_bytes(self) -> int:
        return sum(facts.st_size for _, facts in self._newest_first())

    def trim(self, limit_bytes: int) -> None:
        """Delete the oldest files down to the limit, and those of earlier releases."""
        for path, facts in self._newest_first():
            # Earlier releases did not name the sender, so theirs may hold an unsaved conversation.
            is_unnamed = path.suffix == ".prompt" and sender_of(path) is None
            if facts.st_size < limit_bytes and not is_unnamed:
                limit_bytes -= facts.st_size
            else:
                with suppress(OSError):
                    path.unlink()

    def _stamp_path(self, sender: Sender) -> Path:
        return self.locks / f"prompts-{sender.value}.stamp"

    def _change_stamp(self, sender: Sender) -> None:
        try:
            self._stamp_path(sender).write_text(uuid.uuid4().hex, encoding="ascii")
        except OSError:
            self.trim(0)  # The disk may be full, and this makes room.
            self._stamp_path(sender).write_text(uuid.uuid4().hex, encoding="ascii")

    def _newest_first(self) -> list[tuple[Path, os.stat_result]]:
        files = []
        for path in self.path.glob("*"):
            with suppress(OSError):
                files.append((path, path.stat()))
        return sorted(files, key=lambda file: -file[1].st_mtime)


def sender_of(prompt: Path) -> Sender | None:
    return next((each for each in Sender if f"-{each.value}-" in prompt.name), None)


@dataclass(eq=False)
class _Request:
    origin: Origin
    is_alone: bool
    has_started: bool = False
    ends_at: float = math.inf


class Senders:
    """Knows whose requests one model may be working on. Any thread may call it."""

    def __init__(self) -> None:
        self._requests: list[_Request] = []
        self._lock = threading.Lock()
        self.ever: frozenset[Origin] = frozenset()  # The origins of all requests so far.

    @contextmanager
    def sending(self, origin: Origin) -> Iterator[None]:
        """Wrap each request that is passed to the model."""
        with self._lock:
            others = self._current()
            for other in others:
                other.is_alone = False
            request = _Request(origin, is_alone=all(x.ends_at < math.inf for x in others))
            self._requests.append(request)
            self.ever |= {origin}
        try:
            yield
        finally:
            # Unless its start was seen, the engine may yet start it, or its log may be late.
            is_over = request.is_alone and request.has_started
            request.ends_at = time.monotonic() + (0 if is_over else _LATE_START_S)

    def note_start(self) -> frozenset[Origin]:
        """Return the origins of the requests of which the engine may just have started one."""
        with self._lock:
            current = self._current()
            for request in current:
                request.has_started = True
            return frozenset(request.origin for request in current)

    def _current(self) -> list[_Request]:
        now = time.monotonic()
        self._requests = [request for request in self._requests if request.ends_at > now]
        return self._requests
