"""The results of the loads so far: scores, failures, the machine's noise and the leader."""

import math
import statistics

from fitroom.tuning.tuner.gaussian_process import LOAD_NOISE, GaussianProcess, Point
from fitroom.tuning.tuner.space import Space

COST_OF_A_CHANGE = 0.004  # this penalty keeps settings that do nothing out of the winner
# Errors are clipped this far below their median. A spill out of VRAM rules out its own point, but
# how slow that was says nothing about the neighbouring points.
_MAX_DROP = 0.4


class TrialScores:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.scores: dict[Point, list[float]] = {}  # logarithms, one for each load
        self.failed: list[Point] = []
        self.loads = 0
        self._scatters: list[float] = []

    def add(self, point: Point, score: float, scatter: float | None) -> None:
        self.loads += 1
        self.scores.setdefault(point, []).append(math.log(score))
        if scatter is not None:
            self._scatters.append(scatter)

    def rule_out(self, point: Point, with_supersets: bool) -> None:
        """Record a failure. `with_supersets` also drops points that make all of its changes."""
        self.loads += 1
        self.failed.append(point)
        self.scores.pop(point, None)  # settings that fail only sometimes are no use either
        if with_supersets:
            for other in list(self.scores):
                if self.space.includes(other, point):
                    del self.scores[other]

    def mean(self, point: Point) -> float:
        return statistics.fmean(self.scores[point])

    def lead_of(self, point: Point) -> float:
        """Return a point's mean log score minus the start's, or infinity if the start failed."""
        start = self.space.start
        return self.mean(point) - self.mean(start) if start in self.scores else math.inf

    def variances(self) -> list[float]:
        """Return every estimate of one load's noise, from repeated loads and within loads."""
        repeats = [statistics.variance(each) for each in self.scores.values() if len(each) > 1]
        return repeats + [scatter**2 for scatter in self._scatters]

    def change_cost(self) -> float:
        """Return the penalty for each changed setting, which is larger on a noisy machine."""
        return max(COST_OF_A_CHANGE, math.sqrt(statistics.fmean(self.variances() or [0])))

    def gaussian_process(self) -> GaussianProcess:
        """Fit a Gaussian process to the planner's errors on the tried points."""
        errors = {
            point: [score - (self.space.expected(point) or 0) for score in scores]
            for point, scores in self.scores.items()
        }
        floor = statistics.median_high(e for each in errors.values() for e in each) - _MAX_DROP
        clipped = {point: [max(e, floor) for e in each] for point, each in errors.items()}
        return GaussianProcess(self.space.axes, clipped)

    def leader(self) -> Point | None:
        """Return the tried point that is probably fastest, by its own and nearby scores."""
        if not self.scores:
            return None
        space = self.space
        change_cost = self.change_cost()
        least = max(map(self.mean, self.scores)) - 3 * max(LOAD_NOISE, change_cost)
        close = [point for point in self.scores if self.mean(point) > least]
        close = [point for point in close if not self._is_outdone(point)]
        errors, _ = self.gaussian_process().predict_relative(close, close[0])
        merits = [
            error + (space.expected(point) or 0) - change_cost * space.changes(point)
            for point, error in zip(close, errors, strict=True)
        ]
        return close[merits.index(max(merits))]

    def _is_outdone(self, point: Point) -> bool:
        """Return whether a point that makes only some of this one's changes ran faster."""
        parts = (other for other in self.scores if self.space.includes(point, other))
        return any(self.mean(part) > self.mean(point) for part in parts)

    def is_open(self, point: Point) -> bool:
        """Return whether a point is untried, and has no values that are blamed for a failure."""
        if point in self.scores or point in self.failed:
            return False
        if not self.scores:
            return True
        for failed in self.failed:
            unproven = [
                place
                for place, value in enumerate(failed)
                if all(good[place] != value for good in self.scores)
            ]
            shared = [place for place in unproven if point[place] == failed[place]]
            failed_twice = any(sum(f[at] == point[at] for f in self.failed) > 1 for at in shared)
            if failed_twice or (unproven and shared == unproven):
                return False
        return True
