"""Starting at login on Windows: a value under the user's Run key."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

assert sys.platform == "win32"
import winreg  # noqa: E402

_RUN = r"Software\Microsoft\Windows\CurrentVersion\Run"
# Settings and Task Manager keep their switch for each entry here, under the entry's name.
_APPROVED = r"Software\Microsoft\Windows\CurrentVersion\Explorer\StartupApproved\Run"
_LONGEST_COMMAND = 260


def is_enabled(name: str) -> bool:
    """Return whether the entry exists and is not disabled."""
    if not _read(_RUN, name):
        return False
    switch = _read(_APPROVED, name)
    # The first byte of the switch is odd while the entry is disabled.
    is_disabled = isinstance(switch, bytes) and len(switch) > 0 and switch[0] % 2 == 1
    return not is_disabled


def enable(name: str, command: Sequence[str]) -> None:
    """Write the entry afresh. Raise ValueError if the command is too long for Windows to run."""
    # The program is always quoted, because the uninstaller knows its own entries by that form.
    line = f'"{command[0]}" {subprocess.list2cmdline(command[1:])}'
    if len(line) > _LONGEST_COMMAND:
        raise ValueError(
            f"Windows runs a command of at most {_LONGEST_COMMAND} characters at login, and this "
            f"one has {len(line)}. Move Fitroom or its data folder to a shorter path."
        )
    with winreg.CreateKeyEx(winreg.HKEY_CURRENT_USER, _RUN, access=winreg.KEY_SET_VALUE) as key:
        winreg.SetValueEx(key, name, 0, winreg.REG_SZ, line)
    _delete(_APPROVED, name)


def remove(name: str) -> None:
    """Delete the entry and its switch, if there are any."""
    _delete(_RUN, name)
    _delete(_APPROVED, name)


def _read(path: str, name: str) -> object:
    try:
        with winreg.OpenKey(winreg.HKEY_CURRENT_USER, path) as key:
            return winreg.QueryValueEx(key, name)[0]
    except FileNotFoundError:
        return None


def _delete(path: str, name: str) -> None:
    with (
        suppress(FileNotFoundError),
        winreg.OpenKey(winreg.HKEY_CURRENT_USER, path, access=winreg.KEY_SET_VALUE) as key,
    ):
        winreg.DeleteValue(key, name)
