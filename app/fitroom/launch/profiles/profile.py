"""A profile, where it was made, and how it combines with what is asked for now."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fitroom.core import units
from fitroom.core.engine import Engine
from fitroom.core.errors import FitroomError
from fitroom.core.machine import Machine
from fitroom.core.model import Model
from fitroom.core.options import OPTIONS, Aim, LaunchOptions, without
from fitroom.core.task import Task
from fitroom.storage.file_names import typable_name

AUTOMATIC = "automatic"  # the name that stands for no profile
MAX_NAME_LENGTH = 80
_RAM_TOLERANCE = 0.1  # firmware and systems keep different amounts for themselves
_VRAM_TOLERANCE = 0.08


@dataclass(frozen=True)
class Card:
    name: str
    vram_mib: int
    driver: str | None = None

    def is_like(self, other: "Card") -> bool:
        """Return whether two cards are the same model.

        Engines name one card differently, so it is enough that one name holds the other's words.
        """
        ours = set(re.findall(r"\w+", self.name.lower()))
        theirs = set(re.findall(r"\w+", other.name.lower()))
        same_size = abs(self.vram_mib - other.vram_mib) <= _VRAM_TOLERANCE * self.vram_mib
        return same_size and (ours <= theirs or theirs <= ours)


@dataclass(frozen=True)
class Hardware:
    """The facts about a computer that are the same whichever engine reports them."""

    cpu: str
    ram_mib: int
    gpus: tuple[Card, ...] = ()

    @classmethod
    def of(cls, machine: Machine) -> "Hardware":
        # An integrated GPU goes with its processor, and only some engines list it.
        own = (gpu for gpu in machine.gpus if not gpu.unified and gpu.backend != "rpc")
        cards = (Card(gpu.name, gpu.vram_mib, gpu.driver) for gpu in own)
        ordered = sorted(cards, key=lambda card: (card.vram_mib, card.name))
        return cls(machine.cpu.name, machine.ram_mib, tuple(ordered))

    def is_like(self, other: "Hardware") -> bool:
        return (
            self.cpu == other.cpu
            and abs(self.ram_mib - other.ram_mib) <= _RAM_TOLERANCE * self.ram_mib
            and len(self.gpus) == len(other.gpus)
            and all(map(Card.is_like, self.gpus, other.gpus))
        )

    def distance(self, other: "Hardware") -> tuple[bool, int, int]:
        """Return a sort key for similarity: by processor, then by VRAM, then by RAM."""
        ours = sum(card.vram_mib for card in self.gpus)
        theirs = sum(card.vram_mib for card in other.gpus)
        return self.cpu != other.cpu, abs(ours - theirs), abs(self.ram_mib - other.ram_mib)

    def __str__(self) -> str:
        cards = " + ".join(card.name for card in self.gpus) or "no graphics card"
        return f"{self.cpu}, {units.memory(self.ram_mib)}, {cards}"


@dataclass(frozen=True)
class Origin:
    """The model, hardware and engine that settings were chosen for."""

    model: str  # its ref
    file: str
    file_bytes: int
    hardware: Hardware
    engine: str | None = None  # with its build
    path: str | None = None  # of its file, which is its ref until a hub's model is found to be it
    sha256: str | None = None
    file_id: str | None = None  # it survives renaming, and needs no checksum

    @classmethod
    def of(cls, model: Model, hardware: Hardware, engine: Engine | None = None) -> "Origin":
        file = PurePosixPath(model.files[0].name).name if model.files else model.ref
        label = engine_label(engine) if engine and engine.installed else None
        sha256 = model.files[0].sha256 if model.files else None
        path = model.path if model.files else None
        name = typable_name(path) if path else None
        return cls(model.ref, file, model.size_bytes, hardware, label, name, sha256, _file_id(path))

    def has_model_of(self, other: "Origin") -> bool:
        """Return whether both origins have the same model.

        One file can be named by a repository or by its path, and can be renamed, moved or copied.
        """
        same_file = (self.file, self.file_bytes) == (other.file, other.file_bytes)
        same_name = self.model in (other.model, other.path) or self.path == other.model
        same_content = self.sha256 is not None and self.sha256 == other.sha256
        same_id = self.file_id is not None and self.file_id == other.file_id
        return same_file or same_name or same_content or same_id

    def changes_until(self, now: "Origin") -> tuple[str, ...]:
        """Return the reasons why these settings may be stale, or none if nothing has changed."""
        if not self.hardware.is_like(now.hardware):
            return (f"it was made on other hardware ({self.hardware})",)
        pairs = zip(self.hardware.gpus, now.hardware.gpus, strict=True)
        before_and_after = [
            *(("the GPU driver", old.driver, new.driver) for old, new in pairs),
            ("the engine", self.engine, now.engine),
            ("the model file", f"{self.file_bytes:,} bytes", f"{now.file_bytes:,} bytes"),
        ]
        changes = (
            f"{what} changed from {old} to {new}"
            for what, old, new in before_and_after
            if old and new and old != new
        )
        return tuple(dict.fromkeys(changes))


def _file_id(path: Path | None) -> str | None:
    try:
        status = path.stat() if path else None
    except OSError:
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}" if status else None


@dataclass(frozen=True)
class Profile:
    name: str
    options: LaunchOptions
    origin: Origin
    is_default: bool = False
    tuned: bool = False  # the tuner chose these settings, and the user has not changed them
    note: str = ""
    id: int | None = None  # once stored

    def is_called(self, name: str) -> bool:
        return self.name.casefold() == name.strip().casefold()


def engine_label(engine: Engine) -> str:
    """Return the engine's name, with its build number unless the name already has it."""
    build = f"b{engine.capabilities.build}" if engine.capabilities.build else ""
    return engine.name if build in engine.name else f"{engine.name} ({build})"


def checked_name(name: str) -> str:
    """Return a profile's name without outer spaces, and refuse an invalid or reserved one."""
    name = name.strip()
    if name.casefold() == AUTOMATIC:
        raise FitroomError("bad_profile", f"The name “{name}” stands for no profile at all.")
    if not 0 < len(name) <= MAX_NAME_LENGTH or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        message = f"A profile's name is one line of 1 to {MAX_NAME_LENGTH} characters."
        raise FitroomError("bad_profile", message)
    return name


def portable(options: LaunchOptions) -> LaunchOptions:
    """Keep the options that depend only on the model, and drop those for one computer."""
    return without(options, (key for key, entry in OPTIONS.items() if entry.depends_on != "model"))


def named(profiles: Sequence[Profile], name: str) -> Profile:
    """Return the profile with this name, or raise an error that lists the known names."""
    for profile in profiles:
        if profile.is_called(name):
            return profile
    names = ", ".join(f"“{profile.name}”" for profile in profiles)
    known = f"Its profiles are {names}." if profiles else "It has none yet."
    raise FitroomError("unknown_profile", f"This model has no profile called “{name}”. {known}")


def default_profile(
    profiles: Sequence[Profile], hardware: Hardware, aim: Aim | None, task: Task
) -> Profile | None:
    """Return the default profile for this hardware, or None.

    If the default was tuned, a profile that was tuned for `aim` takes its place.
    """
    own = [profile for profile in profiles if profile.origin.hardware.is_like(hardware)]
    if profiles and not own:
        task.tell(
            f"The profile “{profiles[0].name}” was made on other hardware "
            f"({profiles[0].origin.hardware}), so it is used only if you choose it."
        )
    default = next((profile for profile in own if profile.is_default), None)
    if default and default.tuned and aim:
        return next((p for p in own if p.tuned and p.options.aim == aim), default)
    return default
