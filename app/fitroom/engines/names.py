"""What `--engine` means: with a scheme an address, with a separator a program, or else a name."""

import itertools
from collections.abc import Container
from pathlib import Path, PureWindowsPath

from fitroom.core.errors import FitroomError
from fitroom.process.programs import program_at
from fitroom.storage.files import full_path


def is_address(engine: str) -> bool:
    return "://" in engine


def is_program(engine: str) -> bool:
    return not is_address(engine) and ("/" in engine or "\\" in engine)


def is_called(engine: str, name: str) -> bool:
    """Return whether `engine` is this name, or the path of a program with this name."""
    text = engine.strip().casefold()
    if is_program(text):
        return name == PureWindowsPath(text).name.removesuffix(".exe")
    return name == text


def unused_name(stem: str, taken: Container[str]) -> str:
    """Return `stem`, or the first of stem-2, stem-3 and so on that is not taken."""
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(name for name in names if name not in taken)


def given_program(engine: str | None) -> Path | None:
    """Return the program if `--engine` is a path, or else None. Raise if it does not exist."""
    if not engine or not is_program(engine):
        return None
    path = program_at(full_path(engine.strip()))
    if not path.is_file():
        raise FitroomError("engine_missing", f"There is no program at {path}.")
    return path
