"""What `--engine` means: with a scheme an address, with a separator a program, or else a name."""

import itertools
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import ClassVar

from fitroom.domain.engine import Kind
from fitroom.domain.errors import FitroomError
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class RemoteSettings:
    SECTION: ClassVar[str] = "remotes"
    addresses: dict[str, str] = field(default_factory=dict)  # by name; the keys are secrets


def is_address(engine: str) -> bool:
    return "://" in engine


def is_program(engine: str) -> bool:
    return not is_address(engine) and ("/" in engine or "\\" in engine)


def is_build_name(engine: str | None) -> bool:
    """For an engine of llama.cpp's kind: it is neither a program nor left to Fitroom."""
    name = (engine or "").strip().casefold()
    return name not in ("", Kind.LLAMA_CPP) and not is_program(name)


def engine_kind(workspace: Workspace, engine: str | None) -> Kind:
    name = (engine or "").strip().casefold()
    program = PureWindowsPath(name).name.removesuffix(".exe") if is_program(name) else name
    if program in (Kind.OLLAMA, Kind.VLLM):
        return Kind(program)
    if is_address(name) or (name and name in workspace.settings.read(RemoteSettings).addresses):
        return Kind.REMOTE
    return Kind.LLAMA_CPP


def unused_name(stem: str, taken: Container[str]) -> str:
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(name for name in names if name not in taken)


def given_program(engine: str | None) -> Path | None:
    """The program that `--engine` names by its path, which must then exist."""
    if not engine or not is_program(engine):
        return None
    path = Path(engine.strip()).expanduser().absolute()
    if not path.is_file():
        raise FitroomError("engine_missing", f"There is no program at {path}.")
    return path
