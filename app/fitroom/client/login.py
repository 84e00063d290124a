"""Starts the service when the user logs in.

The system's own entry is the only state, so a change in the system's settings shows here too.
Each data folder has an entry of its own, as it has a service of its own.
"""

import hashlib
import os
import sys
from collections.abc import Sequence

from fitroom.core.errors import FitroomError, explain
from fitroom.storage.workspace import Workspace

if sys.platform == "win32":
    from fitroom.client import login_windows as system
elif sys.platform == "darwin":
    from fitroom.client import login_macos as system
else:
    from fitroom.client import login_linux as system


def starts_at_login(workspace: Workspace) -> bool:
    """Return whether this data folder has an entry that the user has not disabled."""
    try:
        return system.is_enabled(entry_name(workspace))
    except OSError as error:
        raise _failure("Cannot tell whether Fitroom starts at login.", error) from error


def set_start_at_login(workspace: Workspace, wanted: bool, program: Sequence[str]) -> None:
    """Add or remove this data folder's entry. `program` is the command that starts Fitroom.

    Adding replaces an earlier entry, and enables one that the user has disabled.
    """
    name = entry_name(workspace)
    command = [*program, "--home", str(workspace.home.absolute()), "serve", "--background"]
    try:
        if wanted:
            system.enable(name, command)
        else:
            system.remove(name)
    except (OSError, ValueError) as error:
        state = "on" if wanted else "off"
        raise _failure(f"Cannot turn {state} starting at login.", error) from error


def entry_name(workspace: Workspace) -> str:
    """Return a name that is the same for every spelling of the data folder's path.

    The Windows uninstaller finds the entries by the start of this name.
    """
    folder = os.path.normcase(os.path.realpath(workspace.home))
    digest = hashlib.sha256(os.fsencode(folder)).hexdigest()
    return f"fitroom-{digest[:8]}"


def _failure(summary: str, error: OSError | ValueError) -> FitroomError:
    is_from_the_system = isinstance(error, OSError) and error.strerror
    cause = explain(error).message if is_from_the_system else str(error)
    return FitroomError("start_at_login", f"{summary} {cause}")
