"""The combinations of settings that the tuner may try, and what the planner expects of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fitroom.tuning.tuner.belief import Axis, Point


@dataclass(frozen=True)
class Space:
    axes: tuple[Axis, ...]
    start: Point
    estimate: Callable[[Point], float | None]  # the planner's score; None for what cannot run
    sure_step: Point | None = None  # known to be faster, even where the estimate does not show it
    _logs: dict[Point, float | None] = field(default_factory=dict, init=False, repr=False)

    def expected(self, point: Point) -> float | None:
        """The logarithm of the estimate. The planner is asked once."""
        if point not in self._logs:
            estimate = self.estimate(point)
            self._logs[point] = math.log(estimate) if estimate else None
        return self._logs[point]

    def roughly_expected(self, point: Point) -> float:
        """The sum of what the planner expects of each change on its own."""
        base = self.expected(self.start) or 0
        singles = (self.expected(_moved(self.start, *change)) for change in enumerate(point))
        return sum(single - base for single in singles if single is not None)

    def changes(self, point: Point) -> int:
        return apart(point, self.start)

    def includes(self, point: Point, part: Point) -> bool:
        """Whether `point` makes every change that `part` makes."""
        return self.changes(point) == self.changes(part) + apart(point, part)

    def around(self, centre: Point) -> list[Point]:
        """Every point that differs in one or two settings."""
        near = list(self._steps(centre))
        far = (point for step in near for point in self._steps(step))
        return list(dict.fromkeys(map(self._tidy, (*near, *far))))

    def without(self, point: Point, place: int) -> Point:
        """The same, with one amount set to off."""
        return self._tidy(_moved(point, place, 0))

    def _steps(self, point: Point) -> Iterator[Point]:
        for place, axis in enumerate(self.axes):
            yield from (_moved(point, place, value) for value in range(len(axis.values)))

    def _tidy(self, point: Point) -> Point:
        """A setting that has no effect goes back to where it started."""
        values = {axis.name: value for axis, value in zip(self.axes, point, strict=True)}
        return tuple(
            start if axis.needs and values.get(axis.needs) == 0 else value
            for axis, value, start in zip(self.axes, point, self.start, strict=True)
        )


def apart(one: Point, other: Point) -> int:
    """In how many settings they differ."""
    return sum(a != b for a, b in zip(one, other, strict=True))


def _moved(point: Point, place: int, value: int) -> Point:
    return (*point[:place], value, *point[place + 1 :])
