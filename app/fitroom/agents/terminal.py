"""Runs a command of Fitroom in a new terminal window."""

import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from fitroom.core.errors import FitroomError
from fitroom.process.programs import child_options, own_command
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace

# Each of Linux's, with the word after which it takes a command.
_TERMINALS = {
    "x-terminal-emulator": "-e",
    "gnome-terminal": "--",
    "ptyxis": "--",
    "konsole": "-e",
    "xfce4-terminal": "-x",
    "alacritty": "-e",
    "kitty": "--",
    "xterm": "-e",
}


def run_in_terminal(workspace: Workspace, arguments: tuple[str, ...], folder: Path) -> None:
    command = (*own_command(), *arguments)
    env = child_options()["env"]
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_CONSOLE
        process = subprocess.Popen(command, cwd=folder, env=env, creationflags=flags)
    else:
        script = _script(workspace, command, folder, env)
        opener = _opener(arguments)
        process = subprocess.Popen((*opener, str(script)), env=env, start_new_session=True)
    threading.Thread(target=process.wait, name="terminal", daemon=True).start()


def _script(
    workspace: Workspace, command: tuple[str, ...], folder: Path, env: dict[str, str]
) -> Path:
    """A terminal that is open already does not take our environment or our folder."""
    ours = [f"{name}={env[name]}" for name in ("FITROOM_HOME", "PYTHONPATH") if name in env]
    text = (
        f"#!/bin/sh\ncd {shlex.quote(str(folder))} && {shlex.join(('env', *ours, *command))} ||\n"
        '  { echo "Press Enter to close."; read -r _; }\n'
    )
    path = workspace.cache / "clients" / "launch.command"
    write_atomically(path, text.encode(errors="surrogateescape"))
    path.chmod(0o700)
    return path


def _opener(arguments: tuple[str, ...]) -> tuple[str, ...]:
    if sys.platform == "darwin":
        return ("open", "-a", "Terminal")
    for name, flag in _TERMINALS.items():
        program = shutil.which(name)
        if program:
            return (program, flag)
    message = f"No terminal was found. Open one, and run: fitroom {' '.join(arguments)}"
    raise FitroomError("no_terminal", message)
