"""A child process that never outlives us, its output, and the watchdog that notices a hang."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from fitroom.core import units
from fitroom.core.errors import FitroomError, Fix
from fitroom.process.guardian import Guardian
from fitroom.process.log import EngineLog
from fitroom.process.programs import child_options

_CHUNK_BYTES = 32_768
_FLOOD_BYTES = 4_096
_LONGEST_PAUSE_S = 0.01
_GRACE_S = 2.0
_DYING_S = 30
_SLICES = 20
_DETAIL_LINES = 12


@dataclass(frozen=True)
class Effort:
    """The work that a process has done so far. While this changes, the process is not hung."""

    cpu_s: float = 0.0
    loaded_bytes: int = 0  # resident or read, whichever is more


class SupervisedProcess:
    """Runs an engine's process, and copies its output to a log."""

    def __init__(
        self,
        argv: Sequence[str],
        log: EngineLog,
        extra_env: Mapping[str, str] | None = None,
        on_lines: Callable[[list[str]], object] = lambda lines: None,
        folder: str | None = None,
    ) -> None:
        """Start the process.

        Pass secrets in `extra_env`, not in `argv`. `on_lines` is called with new output, on the
        thread that reads it. It runs in `folder`, or else in the caller's.
        """
        self.argv = tuple(argv)
        self.log = log
        self._first_line = log.count
        self._on_lines = on_lines
        self._stopping = threading.Lock()
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        options = child_options(extra_env) | pipes
        if folder:
            options["cwd"] = folder
        self._descendants: set[psutil.Process] = set()  # All that may still be running.
        self._guardian = Guardian()
        try:
            self._child = self._guardian.spawn(argv, options)
        except (OSError, ValueError) as error:
            self._guardian.close()
            cause = getattr(error, "strerror", None) or error
            message = f"The engine {argv[0]} cannot be started: {cause}."
            raise FitroomError("engine_broken", message, Fix.UPDATE_ENGINE) from error
        self.pid = self._child.pid
        self._reader = threading.Thread(target=self._drain, name="fitroom-engine-log", daemon=True)
        self._reader.start()

    def exit_status(self) -> int | None:
        """Return the exit status (minus the signal, if one ended it), or None while it runs.

        Once a status has been returned, the log is complete.
        """
        status = self._child.poll()
        if status is not None:
            self.stop()
        return status

    def lines(self) -> list[str]:
        """Return the lines of the log since this process started."""
        return self.log.since(self._first_line)[0]

    def listens_on(self, port: int) -> bool:
        """Return whether this process, or one that it started, listens on the port."""
        return any(found == port for _, found in self.listeners())

    def listeners(self) -> list[tuple[str, int]]:
        """Return each address and port on which this process and its descendants listen."""
        listeners = []
        for process in self._family():
            with suppress(psutil.Error, OSError):
                for found in process.net_connections("tcp"):
                    if found.status == psutil.CONN_LISTEN:
                        listeners.append((found.laddr.ip, found.laddr.port))
        return listeners

    def effort(self) -> Effort:
        """Return the CPU time and loaded bytes of this process and its descendants."""
        cpu_s = 0.0
        loaded_bytes = 0
        for process in self._family():
            with suppress(psutil.Error, OSError):
                cpu_s += sum(process.cpu_times()[:2])
                loaded_bytes = max(loaded_bytes, process.memory_info().rss)
                if sys.platform != "darwin":
                    loaded_bytes = max(loaded_bytes, process.io_counters().read_bytes)
        return Effort(cpu_s, loaded_bytes)

    def stop(self) -> None:
        """Ask the process to stop, kill it after a grace period, and wait for its last output."""
        with self._stopping:
            if self._child.poll() is None:
                self._family()  # Once it has gone, its descendants can no longer be found.
                self._guardian.ask_to_stop()
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(_GRACE_S)
            self._guardian.close()
            self._child.kill()  # in case it left its group
            with suppress(subprocess.TimeoutExpired):  # a driver can hold a process for ever
                self._child.wait(_DYING_S)
            self._end_descendants()
            # Wait in slices, so that one stall of our own process cannot use up the whole wait.
            for _ in range(_SLICES):
                self._reader.join(_GRACE_S / _SLICES)

    def _family(self) -> list[psutil.Process]:
        if self._child.returncode is None:
            with suppress(psutil.Error):
                process = psutil.Process(self.pid)
                children = process.children(recursive=True)
                self._descendants = {*children, *filter(_is_alive, self._descendants)}
                return [process, *self._descendants]
        return []

    def _end_descendants(self) -> None:
        """Kill those that have left the guardian's group, and wait until all have let go."""
        remaining = self._descendants
        self._descendants = set()
        for process in remaining:
            with suppress(psutil.Error, OSError):
                process.kill()  # psutil first makes sure that the id has not been reused.
        deadline = time.monotonic() + _DYING_S
        while any(map(_is_alive, remaining)) and time.monotonic() < deadline:
            time.sleep(_LONGEST_PAUSE_S)

    def _drain(self) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as pipe:
            unfinished = b""
            while chunk := os.read(pipe.fileno(), _CHUNK_BYTES):
                output = (unfinished + chunk).replace(b"\r", b"\n")
                whole, _, unfinished = output.rpartition(b"\n")
                unfinished = unfinished[:_CHUNK_BYTES]  # the log keeps only a line's start anyway
                began_s = time.perf_counter()
                self._record(whole)
                if len(whole) > _FLOOD_BYTES:
                    # In a flood of output, leave the GIL to the window for half of the time.
                    time.sleep(min(time.perf_counter() - began_s, _LONGEST_PAUSE_S))
            self._record(unfinished)

    def _record(self, output: bytes) -> None:
        lines = self.log.write(output.decode(errors="replace"))
        if lines:
            self._on_lines(lines)


def _is_alive(process: psutil.Process) -> bool:
    """A zombie holds its memory and its ports until the last of its threads has ended."""
    try:
        if not process.is_running():
            return False
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except (psutil.Error, OSError):
        return False


@dataclass(frozen=True)
class HangLimits:
    """The limits past which an engine counts as hung.

    They count checks and not seconds, so that a computer's sleep is not taken for a hang.
    """

    check_s: float = 5.0
    silent_checks: int = 6  # it neither answers nor uses the processor
    stuck_checks: int = 120  # it is alive, and its work does not advance


class Watchdog:
    """Notices when a supervised process stops answering or stops making progress."""

    def __init__(self, process: SupervisedProcess, hang_limits: HangLimits) -> None:
        self._process = process
        self._hang_limits = hang_limits
        self._checked_at = time.monotonic()
        self._progress: object = None
        self._effort = Effort()
        self._silent = 0
        self._stuck = 0

    def check(
        self, progress: object, busy: bool, answers: Callable[[], bool]
    ) -> FitroomError | None:
        """Return an error if the engine has hung, and None otherwise.

        `progress` is any value that changes as work advances. `answers` asks the server whether
        it is alive.
        """
        if time.monotonic() - self._checked_at < self._hang_limits.check_s:
            return None
        self._checked_at = time.monotonic()
        advanced = progress != self._progress
        self._progress = progress
        if advanced:
            self._silent = 0
            self._stuck = 0
        elif answers():
            self._silent = 0
            self._stuck = self._stuck + 1 if busy else 0
        else:
            # All of its HTTP threads may be waiting on one long prompt, so see whether it works.
            previous = self._effort
            self._effort = self._process.effort()
            self._silent = self._silent + 1 if previous == self._effort else 0
            self._stuck += 1
        if self._silent >= self._hang_limits.silent_checks:
            return self._hung("stopped answering", self._silent)
        if self._stuck >= self._hang_limits.stuck_checks:
            return self._hung("made no progress", self._stuck)
        return None

    def _hung(self, symptom: str, checks: int) -> FitroomError:
        waited = units.duration(checks * self._hang_limits.check_s)
        detail = "\n".join(self._process.lines()[-_DETAIL_LINES:])
        message = f"The engine has hung: it {symptom} for {waited}."
        return FitroomError("engine_hung", message, Fix.RETRY, detail)
