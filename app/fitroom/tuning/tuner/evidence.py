"""What the loads so far have shown: scores, failures, the machine's noise and who leads."""

import math
import statistics

from fitroom.tuning.tuner.belief import LOAD_NOISE, Belief, Point
from fitroom.tuning.tuner.space import Space

COST_OF_A_CHANGE = 0.004  # keeps settings that do nothing from riding along with a winner
_SHARP_FALL = 0.4  # a spill says "not this", and its depth says nothing about the neighbours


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

    def rule_out(self, point: Point, with_its_like: bool) -> None:
        """`with_its_like` also forgets the points that have all of this one's changes."""
        self.loads += 1
        self.failed.append(point)
        self.scores.pop(point, None)  # what fails one time in two is no use either
        for other in list(self.scores) if with_its_like else ():
            if self.space.includes(other, point):
                del self.scores[other]

    def mean(self, point: Point) -> float:
        return statistics.fmean(self.scores[point])

    def lead_of(self, point: Point) -> float:
        start = self.space.start
        return self.mean(point) - self.mean(start) if start in self.scores else math.inf

    def variances(self) -> list[float]:
        """Every sight that we have had of one load's noise: between loads, and within them."""
        repeats = [statistics.variance(each) for each in self.scores.values() if len(each) > 1]
        return repeats + [scatter**2 for scatter in self._scatters]

    def change_cost(self) -> float:
        """On a noisy machine, each change has to show more before it is believed."""
        return max(COST_OF_A_CHANGE, math.sqrt(statistics.fmean(self.variances() or [0])))

    def belief(self) -> Belief:
        errors = {
            point: [score - (self.space.expected(point) or 0) for score in scores]
            for point, scores in self.scores.items()
        }
        floor = statistics.median_high(e for each in errors.values() for e in each) - _SHARP_FALL
        clipped = {point: [max(e, floor) for e in each] for point, each in errors.items()}
        return Belief(self.space.axes, clipped)

    def leader(self) -> Point | None:
        """The tried point that is probably fastest, by its own score and by its neighbours'."""
        if not self.scores:
            return None
        space = self.space
        change_cost = self.change_cost()
        least = max(map(self.mean, self.scores)) - 3 * max(LOAD_NOISE, change_cost)
        close = [point for point in self.scores if self.mean(point) > least]
        close = [point for point in close if not self._is_outdone(point)]
        errors, _ = self.belief().against(close, close[0])
        merits = [
            error + (space.expected(point) or 0) - change_cost * space.changes(point)
            for point, error in zip(close, errors, strict=True)
        ]
        return close[merits.index(max(merits))]

    def _is_outdone(self, point: Point) -> bool:
        """Only some of its changes, and none besides, ran faster."""
        parts = (other for other in self.scores if self.space.includes(point, other))
        return any(self.mean(part) > self.mean(point) for part in parts)

    def is_open(self, point: Point) -> bool:
        """Not tried, and without the values that are to blame for a failure."""
        if point in self.scores or point in self.failed:
            return False
        for failed in self.failed if self.scores else ():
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
