"""Runs a program under a cap on its memory and its time.

The program is watched from outside, which works alike on every system. macOS ignores a limit on
the address space, and a program that is busy in a native library cannot watch itself.
"""

import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from enum import Enum, auto

import psutil

from fitroom.core.cancel import Cancel
from fitroom.process.guardian import Guardian
from fitroom.process.programs import child_options

_POLL_S = 0.02  # A program fills some tens of megabytes in this time.


class Outcome(Enum):
    DONE = auto()
    FAILED = auto()
    OUT_OF_MEMORY = auto()
    OUT_OF_TIME = auto()


def run_capped(
    argv: Sequence[str],
    given: Sequence[bytes],
    on_line: Callable[[bytes], object],
    *,
    max_bytes: int,
    max_s: float,
    cancel: Cancel,
    extra_env: Mapping[str, str] | None = None,
) -> Outcome:
    """Give a program its whole input, and pass on each whole line that it then writes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with closing(Guardian()) as guardian, cancel.calling(guardian.ask_to_stop):
        process = guardian.spawn(argv, child_options(extra_env) | pipes)
        assert process.stdin and process.stdout
        watcher = _Watcher(psutil.Process(process.pid), max_bytes, max_s, guardian.ask_to_stop)
        watcher.start()
        try:
            with suppress(OSError), process.stdin:  # It may be stopped before it has read it all.
                process.stdin.writelines(given)
            for line in process.stdout:
                if line.endswith(b"\n"):
                    on_line(line)
            process.wait()
        finally:
            watcher.finish()
            process.kill()
            process.wait()
            process.stdout.close()
    cancel.check()
    return watcher.exceeded or (Outcome.FAILED if process.returncode else Outcome.DONE)


class _Watcher(threading.Thread):
    def __init__(
        self, process: psutil.Process, max_bytes: int, max_s: float, stop: Callable[[], object]
    ) -> None:
        super().__init__(name="fitroom-cap", daemon=True)
        self.exceeded: Outcome | None = None
        self._process = process
        self._max_bytes = max_bytes
        self._deadline = time.monotonic() + max_s
        self._stop_program = stop
        self._over = threading.Event()

    def finish(self) -> None:
        self._over.set()
        self.join()

    def run(self) -> None:
        while not (self.exceeded or self._over.wait(_POLL_S)):
            with suppress(psutil.Error, OSError):  # It has just ended.
                # On Windows, the Python of a virtual environment only starts the real one.
                children = self._process.children() if psutil.WINDOWS else []
                used = sum(each.memory_info().rss for each in (self._process, *children))
                if used > self._max_bytes:
                    self.exceeded = Outcome.OUT_OF_MEMORY
            if time.monotonic() > self._deadline:
                self.exceeded = Outcome.OUT_OF_TIME
        if self.exceeded:
            self._stop_program()
