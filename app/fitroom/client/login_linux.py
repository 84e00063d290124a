"""Starting at login on Linux: a desktop entry in the XDG autostart folder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fitroom.storage.files import write_atomically

# The first is the standard way to disable an entry. GNOME and its relatives also use the second.
_DISABLING = (("Hidden", "true"), ("X-GNOME-Autostart-enabled", "false"))
_PLAIN_ARGUMENT = re.compile(r"[\w/.%-]+", re.ASCII)
# These are the control characters that have no escape, and the bytes that are not UTF-8.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")
_STRING_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def is_enabled(name: str) -> bool:
    """Return whether the entry exists and is not disabled."""
    try:
        text = _path(name).read_text(encoding="utf-8", errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return False
    keys = _main_group(text)
    is_disabled = any(keys.get(key) == value for key, value in _DISABLING)
    return "Exec" in keys and not is_disabled


def enable(name: str, command: Sequence[str]) -> None:
    """Write the entry afresh. Raise ValueError if an entry cannot hold the command."""
    lines = [
        "[Desktop Entry]",
        "Type=Application",
        "Name=Fitroom",
        "Comment=Serve local language models in the background",
        f"Exec={_exec_value(command)}",
        "Icon=fitroom",
        "Terminal=false",
        "",
    ]
    write_atomically(_path(name), "\n".join(lines).encode())


def remove(name: str) -> None:
    """Delete the entry, if there is one."""
    _path(name).unlink(missing_ok=True)


def _path(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    if not folder.is_absolute():
        folder = Path.home() / ".config"
    return folder / "autostart" / f"{name}.desktop"


def _main_group(text: str) -> dict[str, str]:
    keys = {}
    group = ""
    for line in text.split("\n"):
        if line.startswith("["):
            group = line.strip()
        elif group == "[Desktop Entry]":
            key, _, value = line.partition("=")
            keys[key.strip()] = value.strip()
    return keys


def _exec_value(command: Sequence[str]) -> str:
    """Write a command by the rules of the Desktop Entry specification.

    A reader undoes the escapes of a string, then the quoting, and then the doubled percent signs.
    """
    # The specification forbids "=" in the program's path, and GLib looks for the program before
    # it undoes "%%". Such a program becomes an argument of `nice -n 0`, which only runs it.
    if "=" in command[0] or "%" in command[0]:
        command = ["nice", "-n", "0", *command]
    return " ".join(map(_quoted, command)).translate(_STRING_ESCAPES)


def _quoted(argument: str) -> str:
    if _UNWRITABLE.search(argument):
        raise ValueError(f"The path {argument!r} has a character that an entry cannot hold.")
    argument = argument.replace("%", "%%")
    if _PLAIN_ARGUMENT.fullmatch(argument):
        return argument
    escaped = re.sub(r'["`$\\]', r"\\\g<0>", argument)
    return f'"{escaped}"'
