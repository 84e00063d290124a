"""Kills a child process on Linux and macOS when Fitroom exits, even if Fitroom is killed.

A shell leads a new process group, which the child joins. The shell waits for the end of a pipe
that only we hold, and then kills its whole group. It starts first, so the child is never
unguarded, and the group's id cannot be reused by another process while the shell is unreaped.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

assert sys.platform != "win32"
_SCRIPT = "trap '' HUP INT TERM; read line; kill -s KILL 0"


class Guardian:
    def __init__(self) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "fitroom-guardian"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            process_group=0,
        )

    def spawn(self, argv: Sequence[str], options: dict[str, Any]) -> "subprocess.Popen[bytes]":
        group: dict[str, Any] = {"process_group": self._shell.pid, "start_new_session": False}
        return subprocess.Popen(argv, **options | group)

    def ask_to_stop(self) -> None:
        self._signal(signal.SIGTERM)

    def close(self) -> None:
        """Kill whatever is left."""
        self._signal(signal.SIGKILL)
        self._shell.communicate()

    def _signal(self, kind: int) -> None:
        if self._shell.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS: only zombies are left
                os.killpg(self._shell.pid, kind)
