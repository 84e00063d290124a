"""Rules out a trial whose answers differ from those of the starting settings."""

from fitroom.core.errors import FitroomError
from fitroom.core.server import Endpoint, Launch
from fitroom.core.task import Task
from fitroom.launch.step_back import WRONG_ANSWERS
from fitroom.measuring import short_check
from fitroom.measuring.agreement import Record, compare, record
from fitroom.measuring.prompts import COMPARED_TEXT
from fitroom.measuring.short_check import CheckResult
from fitroom.tuning.tuner.gaussian_process import Point

_LEAD_TOKENS = 96
_POSITIONS = (16, 48)
_COMPARING_SHARE = 0.01  # Of the budget, for one comparison.
_CHECKING_SHARE = 0.03
# Rounding alone moves less probability than this. docs/figures.md has the measurements.
_MOST_DRIFT = 0.125
_LEAST_SHARE = 0.8  # This is used only for an engine that gives no probabilities.


class AnswerJudge:
    """Knows the starting settings' answers, and which other points have been held against them."""

    def __init__(self, start: Point, first: Launch, budget_s: float) -> None:
        self._start = start
        self._is_enabled = short_check.is_enabled()
        fewest, most = _POSITIONS
        affordable = int((first.plan.decode_tps or 0) * budget_s * _COMPARING_SHARE)
        self._positions = min(max(affordable, fewest), most)
        self._check_s = min(budget_s * _CHECKING_SHARE, short_check.MAX_SECONDS)
        self._reference: Record | None = None
        self._reference_check: CheckResult | None = None
        self._agreeing: set[Point] = set()

    def vouches_for(self, point: Point) -> bool:
        """Return whether the point may be kept."""
        return point in self._agreeing or not self._is_enabled

    def judge(
        self, point: Point, launch: Launch, endpoint: Endpoint, is_finalist: bool, task: Task
    ) -> None:
        """Raise an error if the running engine answers otherwise than the starting settings.

        A finalist also gets the short check, for faults that show only in a long prompt or in
        written text. Where the starting settings did not run, that check is all there is.
        """
        if not self._is_enabled:
            return
        if point == self._start:
            if self._reference is None:
                self._reference = self._record(endpoint, task)
                self._reference_check = self._check(launch, endpoint, task)
            return
        if self._reference and point not in self._agreeing:
            _require_agreement(self._reference, self._record(endpoint, task))
        if is_finalist or (self._reference is None and point not in self._agreeing):
            self._require_passing(self._check(launch, endpoint, task))
        self._agreeing.add(point)

    def _record(self, endpoint: Endpoint, task: Task) -> Record:
        return record(
            endpoint, COMPARED_TEXT, task, lead_tokens=_LEAD_TOKENS, positions=self._positions
        )

    def _check(self, launch: Launch, endpoint: Endpoint, task: Task) -> CheckResult | None:
        size = short_check.size_for(launch, self._check_s)
        return short_check.run_check(endpoint, size, task) if size else None

    def _require_passing(self, result: CheckResult | None) -> None:
        if result is None or result.passed:
            return
        before = self._reference_check
        if self._reference is None or (before and before.passed and result.is_poor):
            message = "It could not repeat a passage from the start of a long prompt."
            raise FitroomError(WRONG_ANSWERS, message)


def _require_agreement(reference: Record, other: Record) -> None:
    agreement = compare(reference, other)
    if agreement.drift is None:
        agrees = agreement.share >= _LEAST_SHARE
    else:
        agrees = agreement.drift <= _MOST_DRIFT
    if not agrees:
        message = (
            "Its answers differ from the starting settings' by more than rounding can cause: it "
            f"chose the same token at {agreement.share:.0%} of {agreement.positions} places."
        )
        raise FitroomError(WRONG_ANSWERS, message)
