"""Saves an engine's prompt cache before it stops, and restores it in the next matching engine.

The engine restores any file of the right shape without complaint, so a file's name holds a hash of
all that it depends on, and its checksum. A failure here only means that the prompt is read again.

A slot is saved only if all that it may hold is allowed on disk. The engine's log says when a slot
takes a request, and the requests that were under way at that moment say whose it may be.
"""

import hashlib
import logging
import os
import re
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

from fitroom.core.cancel import Cancel
from fitroom.core.server import Endpoint, Launch
from fitroom.core.task import Progress, Task
from fitroom.engines.flags import group_flags
from fitroom.engines.llama_cpp.command import can_open
from fitroom.engines.prompt_folder import Origin, PromptFolder, Sender, Senders, sender_of

_LEAST_TOKENS = 256  # a shorter prompt is soon read again, and must not displace a long one
_TIMEOUT_S = 120
_SAMPLES = 16
_SAMPLE_BYTES = 65_536
_CACHE_OPTIONS = ("kv", "kv_k", "kv_v", "kv_unified", "flash_attention", "swa_full", "raw_flags")
# These name the user's own save folder, or files that change the model yet may keep their names.
_EXCLUDING_FLAGS = ("--slot-save-path", "--lora", "--control-vector")
# A slot that is chosen may be filled with any earlier prompt from the engine's cache in RAM. It is
# cut down to the new request only as that is read, which a refused request never is.
_SLOT_EVENT = re.compile(
    r"(print_timing)?: id +(\d{1,3}) \| task -?\d+ \|(?: (selected slot|processing task))?"
)
_log = logging.getLogger(__name__)


def usable_folder(folder: PromptFolder | None, launch: Launch) -> PromptFolder | None:
    """Create and return the folder if this launch can save prompts in it, or else return None."""
    flags = group_flags(launch.plan.options.raw_flags)
    is_excluded = any(flag.key.startswith(_EXCLUDING_FLAGS) for flag in flags)
    offered = launch.engine.capabilities.offers("--slot-save-path")
    if folder and offered and not is_excluded and launch.known_shape.purpose == "chat":
        with suppress(OSError):
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return folder if can_open(folder.path) else None
    return None


class SavedPrompts:
    def __init__(
        self, folder: PromptFolder, senders: Senders, launch: Launch, endpoint: Endpoint
    ) -> None:
        self._folder = folder
        self._senders = senders
        self._endpoint = endpoint
        self._slots = launch.plan.slots
        # This is computed now, because the model's file may be replaced while the engine runs.
        self._identity = _identity(launch)
        self._restored: set[Origin] = set()
        # These two are by slot. A slot that is in neither has had no request.
        self._taken_for: dict[int, frozenset[Origin]] = {}  # It has yet to read the request.
        self._holding: dict[int, frozenset[Origin]] = {}
        folder.trim(folder.limit_bytes())

    def follow(self, lines: list[str]) -> None:
        """Note from the engine's log whose prompt each slot holds."""
        for line in lines:
            event = _SLOT_EVENT.search(line) if " | task " in line else None
            if event is None:
                continue
            slot = int(event[2])
            if event[3]:
                self._taken_for[slot] = self._senders.note_start()
            elif event[1] and slot in self._taken_for:
                self._holding[slot] = self._taken_for[slot]
                del self._taken_for[slot]

    def restore(self, task: Task) -> None:
        for slot in range(self._slots):
            for path in self._files(slot)[:1]:
                task.report(Progress("Restoring the last prompt"))
                self._restored.add(self._folder.origin(sender_of(path) or Sender.UNSAVED))
                with suppress(OSError):
                    is_whole = path.stem.endswith(_checksum(path, task.cancel))
                    if is_whole and self._ask(slot, "restore", path, task.cancel):
                        os.utime(path)
                        continue
                task.cancel.check()
                _remove(path)

    def save(self) -> None:
        limit_bytes = self._folder.limit_bytes()
        slots = self._slots if limit_bytes else 0
        try:
            for slot in range(slots):
                origins = self._origins(slot)
                if self._folder.may_save(origins):
                    self._save(slot, origins)
        except OSError as error:
            _log.warning("The prompt was not saved: %s", error)
        self._folder.trim(limit_bytes)

    def _origins(self, slot: int) -> frozenset[Origin]:
        """Return the origins of what a slot may hold, or none if it has had no request."""
        if slot not in self._taken_for and slot not in self._holding:
            return frozenset()
        is_known = slot not in self._taken_for and self._holding[slot]
        return self._holding[slot] if is_known else self._senders.ever | self._restored

    def _save(self, slot: int, origins: frozenset[Origin]) -> None:
        is_a_chat = any(origin.sender is Sender.CHAT for origin in origins)
        sender = Sender.CHAT if is_a_chat else Sender.PROGRAM
        draft = self._folder.path / f"{uuid.uuid4().hex}.draft"
        earlier = self._files(slot)
        try:
            self._folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.touch(mode=0o600)
            if self._ask(slot, "save", draft, Cancel()) < _LEAST_TOKENS:
                return
            draft.chmod(0o600)
            name = f"{self._identity}-{slot}-{sender.value}-{_checksum(draft, Cancel())}.prompt"
            if self._folder.keep(draft, name, origins):
                for path in earlier:
                    if path.name != name:
                        _remove(path)
        finally:
            _remove(draft)

    def _files(self, slot: int) -> list[Path]:
        return list(self._folder.path.glob(f"{self._identity}-{slot}-*.prompt"))

    def _ask(self, slot: int, action: str, path: Path, cancel: Cancel) -> int:
        """Ask the engine to save or restore a slot, and return the number of tokens."""
        from fitroom.net.http import session

        with session(cancel, direct=True) as client:
            reply = client.post(
                f"{self._endpoint.url}/slots/{slot}?action={action}",
                json={"filename": path.name},
                headers={"Authorization": f"Bearer {self._endpoint.api_key}"},
                timeout=_TIMEOUT_S,
            )
        if not reply.ok:
            raise OSError(reply.text[:200])
        return int(reply.json().get("n_saved") or reply.json().get("n_restored") or 0)


def _identity(launch: Launch) -> str:
    plan = launch.plan
    engine = launch.engine
    settings = [getattr(plan.options, key) for key in _CACHE_OPTIONS]
    facts = (engine.server, engine.capabilities.build, settings, plan.speculation, plan.vision)
    digest = hashlib.sha256(repr((facts, plan.options.projector)).encode(errors="replace"))
    with suppress(OSError):
        digest.update(str(Path(engine.server[0]).stat().st_mtime_ns).encode())
    # Reading 20 GB would take minutes, so sample: weights that differ do so almost everywhere.
    for path in filter(None, (file.path for file in launch.model.needed(plan.vision))):
        with suppress(OSError), path.open("rb") as file:
            status = os.fstat(file.fileno())
            digest.update(repr((status.st_size, status.st_mtime_ns)).encode())
            for sample in range(_SAMPLES):
                file.seek(status.st_size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def _checksum(path: Path, cancel: Cancel) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            cancel.check()
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
