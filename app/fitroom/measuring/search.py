"""The tuner's search. It decides what to load next and who won, and loads nothing itself."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from fitroom.measuring.belief import LOAD_NOISE, Axis, Belief, Point, expected_gain

SMALLEST_GAIN = 0.02  # below this, a change is not worth making however quiet the machine
MAX_ROUNDS = 4
_MAX_EXPLORING, _MAX_REPEATS = 24, 3
_HOPELESS_FAILURES = 3
_WORTH_A_LOAD = 0.002  # the expected gain below which the search has nothing left to hope for
_COST_OF_A_CHANGE = 0.004  # keeps settings that do nothing from riding along with a winner
_SHARP_FALL = 0.4  # a spill says "not this", and its depth says nothing about the neighbours
_SHORTLIST, _MAX_PLANS = 12, 80  # asking the planner about every combination would take seconds
_ROOMY_LOADS = 16
_CLEAR_LEAD = 0.12  # what one round confirms 19 times in 20, and what luck adds to a leader
_WITHIN_REACH = 0.18
_WALKOVER = math.log(1.5)  # a lead that neither noise nor drift explains
_DEAR_START = 1.5
_OBVIOUS_GAIN = math.log(1.25)
_SURENESS = 1.65  # deviations: luck alone passes one time in twenty
_CAUTION = 1.0  # deviations taken off what is believed of settings that were never loaded
_Worth = Callable[[Point, Callable[[Point], float | None]], float]


class Purpose(StrEnum):
    EXPLORE = "explore"
    CONFIRM = "confirm"
    ENDURE = "endure"  # confirm, and then read a long prompt


class Ending(StrEnum):
    WON = "won"
    UNCONFIRMED = "unconfirmed"  # clearly ahead in its trial, and the search stopped there
    TOO_CLOSE = "too_close"
    NOTHING_BETTER = "nothing_better"


@dataclass(frozen=True)
class Space:
    axes: tuple[Axis, ...]
    start: Point
    estimate: Callable[[Point], float | None]  # the planner's score; None for what cannot run


@dataclass(frozen=True)
class Load:
    point: Point
    purpose: Purpose


@dataclass(frozen=True)
class Finding:
    ending: Ending
    point: Point  # the challenger, or the start where there is none
    gain: float = 0.0  # as a share
    noise: float = 0.0  # the gain that it had to exceed


class Search:
    """Ask for `next_load`, carry it out, `record` its score, and read the `finding` at any time."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._estimates: dict[Point, float | None] = {}
        self._scores: dict[Point, list[float]] = {}  # logarithms, one for each load
        self._failed: list[Point] = []
        self._loads = 0
        self._challenger: Point | None = None
        self._duel: list[float] = []  # the start's score, the challenger's, the start's…
        self._is_walkover = False  # the start cannot run, or is too slow to be worth running again
        self.exhausted = False  # it stopped for want of ideas, and not of time

    def next_load(self, loads_left: float, start_cost: float = 1.0) -> Load | None:
        """`start_cost` is how many usual loads one of the starting settings takes."""
        start = self._space.start
        if not self._loads:
            return Load(start, Purpose.EXPLORE)
        if loads_left < 1 or (not self._scores and self._loads >= _HOPELESS_FAILURES):
            return None
        if self._challenger is None:
            reserve = self._reserve(loads_left, start_cost)
            # The first load reads the disk, so it overstates what the next ones will cost.
            if loads_left >= 1 + reserve or self._loads == 1:
                if self._loads < _MAX_EXPLORING and (point := self._most_promising()):
                    return Load(point, Purpose.EXPLORE)
                self.exhausted = True
                if point := self._worth_repeating():
                    return Load(point, Purpose.EXPLORE)
            self._challenger = self._finalist()
        if self._challenger is None or self._is_walkover:
            return None
        return self._duel_load(self._challenger, loads_left - start_cost)

    def record(self, load: Load, score: float | None) -> None:
        """`score` is higher for faster, and None for a load that failed."""
        self._loads += 1
        if score is None:
            self._failed.append(load.point)
            self._scores.pop(load.point, None)  # what fails one time in two is no use either
            if load.purpose is Purpose.ENDURE:  # short runs proved nothing for those like it
                changes = self._changes(load.point)
                for point in list(self._scores):
                    if self._changes(point) == changes + _apart(point, load.point):
                        del self._scores[point]
            self._challenger, self._duel = None, []
            return
        self._scores.setdefault(load.point, []).append(math.log(score))
        if load.purpose is Purpose.ENDURE and not self._duel:
            self._challenger, self._is_walkover = load.point, True
        elif load.purpose is not Purpose.EXPLORE:
            self._duel.append(math.log(score))

    def finding(self) -> Finding:
        start = self._space.start
        leader = self._challenger if self._challenger in self._scores else self._leader()
        if leader is None or leader == start:
            return Finding(Ending.NOTHING_BETTER, start)
        if start not in self._scores:
            return Finding(Ending.WON if self._is_walkover else Ending.UNCONFIRMED, leader)
        if self._is_walkover:
            return Finding(Ending.WON, leader, math.expm1(self._lead_of(leader)))
        # Only the duel counts: the trial that made it the leader may have been a lucky one.
        leads = [new - old for old, new in zip(self._duel[::2], self._duel[1::2], strict=False)]
        lead = statistics.fmean(leads) if leads else self._lead_of(leader)
        noise = max(self._deviation(leads) * _SURENESS, SMALLEST_GAIN)
        ending = Ending.TOO_CLOSE if lead <= noise else Ending.WON if leads else Ending.UNCONFIRMED
        return Finding(ending, leader, math.expm1(lead), math.expm1(noise))

    def _reserve(self, loads_left: float, start_cost: float) -> float:
        """Loads for two rounds where time is plenty or the lead is narrow, and otherwise one."""
        leader = self._leader()
        lead = self._lead_of(leader) if leader else 0
        if SMALLEST_GAIN < lead < _CLEAR_LEAD or self._loads + loads_left > _ROOMY_LOADS:
            return 2 * (start_cost + 1)
        return 1 if lead > _WALKOVER and start_cost > _DEAR_START else start_cost + 1

    def _duel_load(self, challenger: Point, left_after_start: float) -> Load | None:
        rounds, is_mid_round = divmod(len(self._duel), 2)
        if self._space.start not in self._scores:
            return Load(challenger, Purpose.ENDURE)
        if not self._duel and left_after_start < 1:
            leader = self._leader() or challenger
            return Load(leader, Purpose.ENDURE) if self._lead_of(leader) > _WALKOVER else None
        if is_mid_round:
            return Load(challenger, Purpose.CONFIRM if rounds else Purpose.ENDURE)
        finding = self.finding()
        settled = rounds >= 2 and (finding.ending is Ending.WON or finding.gain < SMALLEST_GAIN)
        if settled or rounds >= MAX_ROUNDS or left_after_start < 1:
            return None
        return Load(self._space.start, Purpose.CONFIRM)

    def _deviation(self, leads: Sequence[float]) -> float:
        """Of the mean lead. The usual noise counts as one more observation, since ours are few."""
        usual = 2 * LOAD_NOISE**2
        if len(leads) > 1:  # a machine that drifts moves both sides of a round alike
            variance = (statistics.variance(leads) * (len(leads) - 1) + usual) / len(leads)
            return math.sqrt(variance / len(leads))
        repeats = [2 * statistics.variance(s) for s in self._scores.values() if len(s) > 1]
        return math.sqrt(statistics.fmean([*repeats, usual]))

    def _lead_of(self, point: Point) -> float:
        if self._space.start not in self._scores:
            return math.inf
        ours, theirs = (statistics.fmean(self._scores[p]) for p in (point, self._space.start))
        return ours - theirs

    def _estimate(self, point: Point) -> float | None:
        if point not in self._estimates:
            estimate = self._space.estimate(point)
            self._estimates[point] = math.log(estimate) if estimate else None
        return self._estimates[point]

    def _belief(self) -> Belief:
        errors = {
            point: [score - (self._estimate(point) or 0) for score in scores]
            for point, scores in self._scores.items()
        }
        floor = statistics.median_high(e for each in errors.values() for e in each) - _SHARP_FALL
        clipped = {point: [max(e, floor) for e in each] for point, each in errors.items()}
        return Belief(self._space.axes, clipped)

    def _leader(self) -> Point | None:
        """The tried point that is probably fastest, by its own score and by its neighbours'."""
        if not self._scores:
            return None
        top = max(map(statistics.fmean, self._scores.values()))
        change_cost = self._change_cost()
        least = top - 3 * max(LOAD_NOISE, change_cost)
        close = [point for point, each in self._scores.items() if statistics.fmean(each) > least]
        errors, _ = self._belief().against(close, close[0])
        merits = [
            error + (self._estimate(point) or 0) - change_cost * self._changes(point)
            for point, error in zip(close, errors, strict=True)
        ]
        return close[merits.index(max(merits))]

    def _worth_repeating(self) -> Point | None:
        """Luck can carry a useless change into the lead, so time it again beside its parts."""
        start, leader = self._space.start, self._leader()
        if leader is None or self._changes(leader) < 2:
            return None
        least = statistics.fmean(self._scores[leader]) - _WITHIN_REACH
        parts = {
            point: len(scores)
            for point, scores in self._scores.items()
            if point != start and len(scores) < _MAX_REPEATS and max(scores) > least
            if all(value in pair for value, *pair in zip(point, start, leader, strict=True))
        }
        return min(parts, key=parts.__getitem__, default=None)

    def _change_cost(self) -> float:
        """On a noisy machine, each change has to show more before it is believed."""
        repeats = [statistics.variance(s) for s in self._scores.values() if len(s) > 1]
        return max(_COST_OF_A_CHANGE, math.sqrt(statistics.fmean(repeats or [0])) * _CAUTION)

    def _finalist(self) -> Point | None:
        """The leader, or a safer bet that combines values which have all run: the duel tests it."""
        start, leader = self._space.start, self._leader()
        if leader is None or start not in self._scores:
            return leader
        proven = [set(values) for values in zip(*self._scores, strict=True)]
        blends = [
            point
            for point in self._around(leader)
            if all(value in values for value, values in zip(point, proven, strict=True))
            if self._is_open(point)
        ]
        points, change_cost = [leader, *blends], self._change_cost()
        errors, spreads = self._belief().against(points, leader)
        cautious = dict(zip(points, errors - _CAUTION * spreads, strict=True))

        def merit(point: Point, estimate: Callable[[Point], float | None]) -> float:
            cost = change_cost * self._changes(point)
            return float(cautious[point] + (estimate(point) or 0) - cost)

        best = max(
            [leader, *self._shortlist(blends, merit)], key=lambda p: merit(p, self._estimate)
        )
        lead = self._lead_of(leader) + merit(best, self._estimate) - merit(leader, self._estimate)
        return best if best != start and lead >= SMALLEST_GAIN else None

    def _shortlist(self, points: Sequence[Point], worth: _Worth) -> list[Point]:
        """The best few by rough estimates, of those that the planner says can run."""
        ranked = sorted(points, key=lambda point: -worth(point, self._rough_estimate))
        runnable = (point for point in ranked[:_MAX_PLANS] if self._estimate(point) is not None)
        return list(itertools.islice(runnable, _SHORTLIST))

    def _most_promising(self) -> Point | None:
        leader = self._leader()
        centre = leader or self._space.start
        points = [point for point in self._around(centre) if self._is_open(point)]
        if not points:
            return None
        if leader is None:
            runnable = [p for p in points if _apart(p, centre) == 1 and self._estimate(p)]
            return max(runnable, key=self._novelty, default=None)
        if self._loads == 1 and (obvious := self._obvious_step(points)):
            return obvious
        errors, spreads = self._belief().against(points, leader)
        beliefs = dict(zip(points, zip(errors, spreads, strict=True), strict=True))

        def hope(point: Point, estimate: Callable[[Point], float | None]) -> float:
            error, spread = beliefs[point]
            lead = error + (estimate(point) or 0) - (estimate(leader) or 0)
            extra_changes = self._changes(point) - self._changes(leader)
            return expected_gain(lead - _COST_OF_A_CHANGE * extra_changes, spread)

        hopes = {point: hope(point, self._estimate) for point in self._shortlist(points, hope)}
        if hopes and max(hopes.values()) > _WORTH_A_LOAD:
            return max(hopes, key=hopes.__getitem__)
        return self._untouched(points, leader)

    def _obvious_step(self, points: Sequence[Point]) -> Point | None:
        """A large expected gain is tried on its own: it would hide a loss that came with it."""
        least = (self._estimate(self._space.start) or 0) + _OBVIOUS_GAIN
        singles = {p: self._estimate(p) or -math.inf for p in points if self._changes(p) == 1}
        return max(
            (p for p in singles if singles[p] > least), key=singles.__getitem__, default=None
        )

    def _untouched(self, points: Sequence[Point], leader: Point) -> Point | None:
        """With time to spare, every setting gets one trial, unless the planner halves it."""
        tried = [*self._scores, *self._failed]
        constant = [place for place in range(len(leader)) if len({p[place] for p in tried}) == 1]
        least = (self._estimate(leader) or 0) - math.log(2)
        fresh = {
            point: estimate
            for point in points
            if _apart(point, leader) == 1 and any(point[at] != leader[at] for at in constant)
            if (estimate := self._estimate(point)) is not None and estimate > least
        }
        return max(fresh, key=fresh.__getitem__, default=None)

    def _novelty(self, point: Point) -> tuple[int, float]:
        """After nothing but failures: the change least like theirs, then the most cautious."""
        return min(_apart(point, failed) for failed in self._failed), -(self._estimate(point) or 0)

    def _rough_estimate(self, point: Point) -> float:
        """The sum of what the planner expects of each change on its own."""
        start = self._space.start
        base = self._estimate(start) or 0
        singles = (_moved(start, place, value) for place, value in enumerate(point))
        return sum(e - base for single in singles if (e := self._estimate(single)) is not None)

    def _changes(self, point: Point) -> int:
        return _apart(point, self._space.start)

    def _around(self, centre: Point) -> list[Point]:
        """Every point that differs in one or two settings."""
        near = list(self._steps(centre))
        far = (point for step in near for point in self._steps(step))
        return list(dict.fromkeys(map(self._tidy, (*near, *far))))

    def _steps(self, point: Point) -> Iterator[Point]:
        for place, axis in enumerate(self._space.axes):
            yield from (_moved(point, place, value) for value in range(len(axis.values)))

    def _tidy(self, point: Point) -> Point:
        """A setting that has no effect goes back to where it started."""
        values = {axis.name: value for axis, value in zip(self._space.axes, point, strict=True)}
        return tuple(
            start if axis.needs and values.get(axis.needs) == 0 else value
            for axis, value, start in zip(self._space.axes, point, self._space.start, strict=True)
        )

    def _is_open(self, point: Point) -> bool:
        """Not tried, and without the values that are to blame for a failure."""
        if point in self._scores or point in self._failed:
            return False
        for failed in self._failed if self._scores else ():
            unproven = [
                place
                for place, value in enumerate(failed)
                if all(good[place] != value for good in self._scores)
            ]
            if unproven and all(point[place] == failed[place] for place in unproven):
                return False
        return True


def _moved(point: Point, place: int, value: int) -> Point:
    return (*point[:place], value, *point[place + 1 :])


def _apart(one: Point, other: Point) -> int:
    return sum(a != b for a, b in zip(one, other, strict=True))
