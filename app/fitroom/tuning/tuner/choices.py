"""Which settings deserve a load: the next to try, one to time again, and the finalist."""

import itertools
import math
from collections.abc import Callable, Sequence

from fitroom.tuning.tuner.belief import Point, expected_gain
from fitroom.tuning.tuner.evidence import COST_OF_A_CHANGE, TrialScores
from fitroom.tuning.tuner.space import Space, apart

SMALLEST_GAIN = 0.02  # below this, a change is not worth making however quiet the machine
_MAX_REPEATS = 3
_WORTH_A_LOAD = 0.002  # the expected gain below which the search has nothing left to hope for
_SHORTLIST, _MAX_PLANS = 12, 80  # asking the planner about every combination would take seconds
_WITHIN_REACH = 0.18  # how far behind the leader luck can leave settings that are as fast
_OBVIOUS_GAIN = math.log(1.25)
_Expectation = Callable[[Point], float | None]


def most_promising(seen: TrialScores) -> Point | None:
    space = seen.space
    leader = seen.leader()
    points = [point for point in space.around(leader or space.start) if seen.is_open(point)]
    if not points:
        return None
    if leader is None:
        return _after_failures(seen, points)
    if seen.loads == 1 and (obvious := _obvious_step(space, points)):
        return obvious
    never_off = _never_off(seen, leader)
    lowered = [place for place in never_off if leader[place] < space.start[place]]
    if lowered:
        return space.without(leader, lowered[0])
    errors, spreads = seen.belief().against(points, leader)
    beliefs = dict(zip(points, zip(errors, spreads, strict=True), strict=True))

    def hope(point: Point, expected: _Expectation) -> float:
        error, spread = beliefs[point]
        lead = error + (expected(point) or 0) - (expected(leader) or 0)
        extra_changes = space.changes(point) - space.changes(leader)
        return expected_gain(lead - COST_OF_A_CHANGE * extra_changes, spread)

    hopes = {point: hope(point, space.expected) for point in _shortlist(space, points, hope)}
    if hopes and max(hopes.values()) > _WORTH_A_LOAD:
        return max(hopes, key=hopes.__getitem__)
    return space.without(leader, never_off[0]) if never_off else _untouched(seen, points, leader)


def worth_repeating(seen: TrialScores) -> Point | None:
    """Luck can carry a useless change into the lead, so time it again beside its parts."""
    start = seen.space.start
    leader = seen.leader()
    if leader is None or seen.space.changes(leader) < 2:
        return None
    least = seen.mean(leader) - _WITHIN_REACH
    parts = {
        point: len(scores)
        for point, scores in seen.scores.items()
        if point != start and len(scores) < _MAX_REPEATS and max(scores) > least
        if seen.space.includes(leader, point)
    }
    return min(parts, key=parts.__getitem__, default=None)


def finalist(seen: TrialScores) -> Point | None:
    """The leader, or a safer bet that combines values which have all run: the duel tests it."""
    space = seen.space
    leader = seen.leader()
    if leader is None or space.start not in seen.scores:
        return leader
    proven = [set(values) for values in zip(*seen.scores, strict=True)]
    blends = [
        point
        for point in space.around(leader)
        if all(value in values for value, values in zip(point, proven, strict=True))
        if seen.is_open(point)
    ]
    points = [leader, *blends]
    change_cost = seen.change_cost()
    errors, spreads = seen.belief().against(points, leader)
    cautious = dict(zip(points, errors - spreads, strict=True))  # a blend has never been loaded

    def merit(point: Point, expected: _Expectation = space.expected) -> float:
        cost = change_cost * space.changes(point)
        return float(cautious[point] + (expected(point) or 0) - cost)

    best = max([leader, *_shortlist(space, blends, merit)], key=merit)
    lead = seen.lead_of(leader) + merit(best) - merit(leader)
    return best if best != space.start and lead >= SMALLEST_GAIN else None


def _shortlist(
    space: Space, points: Sequence[Point], worth: Callable[[Point, _Expectation], float]
) -> list[Point]:
    """The best few by rough estimates, of those that the planner says can run."""
    ranked = sorted(points, key=lambda point: -worth(point, space.roughly_expected))
    runnable = (point for point in ranked[:_MAX_PLANS] if space.expected(point) is not None)
    return list(itertools.islice(runnable, _SHORTLIST))


def _after_failures(seen: TrialScores, points: Sequence[Point]) -> Point | None:
    """Nothing has run yet: the change least like those that failed, then the most cautious."""
    space = seen.space
    novelty = {
        point: (min(apart(point, failed) for failed in seen.failed), -expected)
        for point in points
        if space.changes(point) == 1 and (expected := space.expected(point)) is not None
    }
    return max(novelty, key=novelty.__getitem__, default=None)


def _obvious_step(space: Space, points: Sequence[Point]) -> Point | None:
    """A large expected gain is tried on its own: it would hide a loss that came with it."""
    if space.sure_step and space.expected(space.sure_step) is not None:
        return space.sure_step
    singles = [point for point in points if space.changes(point) == 1]
    return _best_above(space, singles, (space.expected(space.start) or 0) + _OBVIOUS_GAIN)


def _never_off(seen: TrialScores, leader: Point) -> list[int]:
    """The doses that every trial had: comparing their sizes cannot show their fixed cost."""
    space = seen.space
    tried = [*seen.scores, *seen.failed]
    return [
        place
        for place, axis in enumerate(space.axes)
        if axis.half_way and all(point[place] for point in tried)
        if space.expected(space.without(leader, place)) is not None
    ]


def _untouched(seen: TrialScores, points: Sequence[Point], leader: Point) -> Point | None:
    """With time to spare, every setting gets one trial, unless the planner halves it."""
    tried = [*seen.scores, *seen.failed]
    constant = [place for place in range(len(leader)) if len({p[place] for p in tried}) == 1]
    fresh = [
        point
        for point in points
        if apart(point, leader) == 1 and any(point[place] != leader[place] for place in constant)
    ]
    return _best_above(seen.space, fresh, (seen.space.expected(leader) or 0) - math.log(2))


def _best_above(space: Space, points: Sequence[Point], least: float) -> Point | None:
    good = {p: e for p in points if (e := space.expected(p)) is not None and e > least}
    return max(good, key=good.__getitem__, default=None)
