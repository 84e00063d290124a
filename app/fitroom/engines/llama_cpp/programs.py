"""Finds llama.cpp's server in a folder, and its other programs beside the server."""

import sys
from pathlib import Path

from fitroom.core.errors import FitroomError, Fix
from fitroom.process.programs import program_at
from fitroom.storage.files import full_path

_SUFFIX = ".exe" if sys.platform == "win32" else ""
_SERVERS = ("llama-server", "llama")  # some builds are one program with subcommands
_INNER_FOLDERS = (".", "bin", "Library/bin", "build/bin", "build/bin/Release")


def find_server(path: Path) -> Path:
    """Return `path` if it is a program, or else the server in the folder `path`."""
    path = program_at(full_path(path))
    if path.is_file():
        return path
    if not path.is_dir():
        raise FitroomError("engine_missing", f"There is no engine at {path}.", Fix.UPDATE_ENGINE)
    for name in _SERVERS:
        for inner in _INNER_FOLDERS:
            server = path / inner / f"{name}{_SUFFIX}"
            if server.is_file():
                return server
    raise FitroomError("engine_missing", f"There is no llama-server in {path}.", Fix.UPDATE_ENGINE)


def tool_command(server: Path, subcommand: str, *names: str) -> tuple[str, ...] | None:
    """Return the command for another tool of the server's build, or None if it is missing."""
    if server.stem == "llama" and subcommand:
        return (str(server), subcommand)
    for folder in (server.parent, server.resolve().parent):
        for name in names:
            program = folder / f"{name}{_SUFFIX}"
            if program.is_file():
                return (str(program),)
    return None
