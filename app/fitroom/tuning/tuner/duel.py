"""The short search: toggle the expert cache, and then toggle MTP on whichever plan leads."""

from fitroom.tuning.tuner.gaussian_process import Point
from fitroom.tuning.tuner.search import Finding, Load, Purpose, SearchOutcome
from fitroom.tuning.tuner.space import Space

_CLEAR_GAIN = 0.06  # each plan is loaded once, and two loads of one plan differ by about 3%
_USUAL_DRAFT_TOKENS = 2


class Duel:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._scores: dict[Point, float] = {}  # 0 for a plan that failed
        places = range(len(space.axes))
        self._to_toggle = sorted(places, key=lambda at: space.axes[at].name == "mtp")  # MTP last
        self.exhausted = False

    def next_load(self, loads_left: float, start_cost: float) -> Load | None:
        if not self._scores:
            return Load(self._space.start, Purpose.EXPLORE)
        while self._to_toggle:
            point = self._toggled(self._leader(), self._to_toggle.pop(0))
            if self._space.expected(point) is not None:
                return Load(point, Purpose.EXPLORE_FULLY)
        self.exhausted = True
        return None

    def record(self, load: Load, score: float | None, scatter: float | None = None) -> None:
        self._scores[load.point] = score or 0

    def finding(self) -> Finding:
        start = self._space.start
        leader = self._leader()
        if leader == start:
            return Finding(SearchOutcome.NOTHING_BETTER, start)
        if not self._scores[start]:
            return Finding(SearchOutcome.WON, leader)
        gain = self._scores[leader] / self._scores[start] - 1
        if gain > _CLEAR_GAIN:
            return Finding(SearchOutcome.WON, leader, gain)
        return Finding(SearchOutcome.TOO_CLOSE, leader, gain, _CLEAR_GAIN)

    def _leader(self) -> Point:
        return max(self._scores, key=self._scores.__getitem__, default=self._space.start)

    def _toggled(self, point: Point, place: int) -> Point:
        """Return the point with one setting turned off if it is on, and on if it is off."""
        axis = self._space.axes[place]
        on = axis.values.index(_USUAL_DRAFT_TOKENS) if axis.name == "mtp" else len(axis.values) - 1
        return (*point[:place], 0 if point[place] else on, *point[place + 1 :])
