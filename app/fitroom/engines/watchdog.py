"""Tells an engine that has hung from one that is only slow."""

import time
from collections.abc import Callable

from fitroom.domain import units
from fitroom.domain.errors import FitroomError, Fix
from fitroom.engines.interface import HangLimits
from fitroom.engines.supervised import Effort, SupervisedProcess

_DETAIL_LINES = 12


class Watchdog:
    def __init__(self, process: SupervisedProcess, hang_limits: HangLimits) -> None:
        self._process, self._hang_limits = process, hang_limits
        self._checked_at = time.monotonic()
        self._progress: object = None
        self._effort = Effort()
        self._silent = self._stuck = 0

    def check(
        self, progress: object, busy: bool, answers: Callable[[], bool]
    ) -> FitroomError | None:
        """`progress` is any value that changes as work advances; `answers` asks the server."""
        if time.monotonic() - self._checked_at < self._hang_limits.check_s:
            return None
        self._checked_at = time.monotonic()
        advanced, self._progress = progress != self._progress, progress
        if advanced:
            self._silent = self._stuck = 0
        elif answers():
            self._silent, self._stuck = 0, self._stuck + 1 if busy else 0
        else:  # every one of its HTTP threads may be waiting on one long prompt
            effort, self._effort = self._effort, self._process.effort()
            self._silent = self._silent + 1 if effort == self._effort else 0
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
