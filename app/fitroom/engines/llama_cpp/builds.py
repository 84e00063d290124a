"""The builds of llama.cpp that Fitroom knows: installed by it, added by the user, or on PATH."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import ClassVar

import msgspec

from fitroom.core.cancel import Cancel
from fitroom.core.engine import Engine
from fitroom.core.errors import FitroomError
from fitroom.engines.llama_cpp.probe import probe
from fitroom.process.programs import on_path
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace

CHECKED_BUILD = "b11669"  # the test suite has run on it, so an install falls back to it
# Written last, so that a folder without it is an install that was interrupted.
_RECORD = "fitroom-engine.json"


class BuildSource(StrEnum):
    RELEASE = "release"
    CONDA = "conda-forge"
    ARCHIVE = "archive"
    ADDED = "added"
    PATH = "path"


@dataclass(frozen=True)
class EngineSettings:
    SECTION: ClassVar[str] = "engines"
    default: str | None = None
    previous: str | None = None  # the default before this one, for rolling back
    programs: dict[str, str] = field(default_factory=dict)  # the user's own, by name


@dataclass(frozen=True)
class Build:
    name: str
    server: str  # in its record, relative to its folder
    origin: BuildSource
    backend: str | None = None
    tag: str | None = None  # of its release
    notes: tuple[str, ...] = ()

    @property
    def ours(self) -> bool:
        """Whether Fitroom installed its files, and so may delete them."""
        return self.origin not in (BuildSource.ADDED, BuildSource.PATH)


def known_builds(workspace: Workspace) -> tuple[Build, ...]:
    """Return the builds by preference: the default, the user's own, the newest, then PATH's."""
    settings = workspace.settings.read(EngineSettings)
    builds = [Build(name, path, BuildSource.ADDED) for name, path in settings.programs.items()]
    installed = filter(None, map(_read_record, workspace.engines.glob(f"*/{_RECORD}")))
    builds += sorted(installed, key=lambda build: (-tag_number(build.tag), build.name))
    server = on_path("llama-server")
    if server:
        builds.append(Build("system", str(server), BuildSource.PATH))
    return tuple(sorted(builds, key=lambda build: build.name != settings.default))


def named_build(workspace: Workspace, name: str) -> Build:
    builds = known_builds(workspace)
    for build in builds:
        if build.name.casefold() == name.strip().casefold():
            return build
    names = ", ".join([*(build.name for build in builds), "llama.cpp", "ollama", "vllm"])
    message = (
        f"No engine is called “{name}”. The names are {names}. "
        "For a program give its path, such as ./llama-server, and start an address with http://."
    )
    raise FitroomError("unknown_engine", message)


def make_default(workspace: Workspace, name: str) -> None:
    """Make a build the default, and remember the previous one for rolling back."""
    others = [build.name for build in known_builds(workspace) if build.name != name]
    changes = {"default": name, "previous": next(iter(others), None)}
    workspace.settings.change(EngineSettings, lambda now: {} if now.default == name else changes)


def tag_number(tag: str | None) -> int:
    """Return the number in a tag such as b11669, or 0 if it has none."""
    return int(tag[1:]) if tag and re.fullmatch(r"b\d{1,9}", tag) else 0


def probe_build(workspace: Workspace, build: Build, cancel: Cancel) -> Engine:
    engine = probe(Path(build.server), cancel, build.name, workspace.cache)
    return replace(engine, notes=build.notes)


def record_build(workspace: Workspace, build: Build) -> None:
    """Write the record that marks a build's folder as completely installed."""
    folder = workspace.engines / build.name
    record = replace(build, server=Path(build.server).relative_to(folder).as_posix())
    write_atomically(folder / _RECORD, msgspec.json.encode(record))


def delete_build(workspace: Workspace, name: str) -> None:
    folder = workspace.engines / name
    (folder / _RECORD).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


def _read_record(path: Path) -> Build | None:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=Build)
    except (OSError, msgspec.DecodeError):
        return None
    return replace(record, name=path.parent.name, server=str(path.parent / record.server))
