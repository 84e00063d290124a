"""Starting at login on macOS: a launch agent, which launchd reads at the next login."""

import os
import plistlib
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from xml.parsers.expat import ExpatError

from fitroom.storage.files import write_atomically

assert sys.platform != "win32"

_TIMEOUT_S = 10


def is_enabled(name: str) -> bool:
    """Return whether the agent exists and is not disabled."""
    try:
        agent = plistlib.loads(_path(name).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (ValueError, ExpatError):
        # launchd does not start an agent whose file is damaged.
        return False
    if not isinstance(agent, dict) or not agent.get("RunAtLoad"):
        return False
    disabled = _disabled_in_launchd(name)
    if disabled is None:
        return not agent.get("Disabled")
    return not disabled


def enable(name: str, command: Sequence[str]) -> None:
    """Write the agent afresh. Raise ValueError if a property list cannot hold the command."""
    agent = {
        "Label": name,
        "ProgramArguments": list(command),
        "RunAtLoad": True,
        # Without this, launchd kills the service as soon as the command that starts it returns.
        "AbandonProcessGroup": True,
        # Without this, launchd limits the processor time and disk speed of the engines.
        "ProcessType": "Interactive",
    }
    try:
        content = plistlib.dumps(agent)
    except ValueError as error:
        raise ValueError("A path has a character that a launch agent cannot hold.") from error
    if _disabled_in_launchd(name):
        _launchctl("enable", f"{_domain()}/{name}")
    write_atomically(_path(name), content)


def remove(name: str) -> None:
    """Delete the agent, if there is one. A service that is running goes on."""
    _path(name).unlink(missing_ok=True)


def _path(name: str) -> Path:
    return Path.home() / "Library" / "LaunchAgents" / f"{name}.plist"


def _domain() -> str:
    # Unlike the gui domain, this one also exists over SSH. The two share their disabled services.
    return f"user/{os.getuid()}"


def _disabled_in_launchd(name: str) -> bool | None:
    """Return launchd's own record, which overrides the agent's file, or None if it has none."""
    listing = _launchctl("print-disabled", _domain())
    found = re.search(rf'"{re.escape(name)}" => (\w+)', listing)
    if found is None:
        return None
    # Older versions of macOS print "true" for a disabled service.
    return found[1] in ("disabled", "true")


def _launchctl(*arguments: str) -> str:
    try:
        done = subprocess.run(
            ["launchctl", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired as error:
        raise OSError("launchctl did not answer.") from error
    if done.returncode:
        raise OSError(f"launchctl {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout
