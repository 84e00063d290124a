"""The settings that the tuner varies, their combinations, and what the planner expects of each.

Each setting has a prior on how far the planner is usually wrong about its effect.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fitroom.core.options import OPTIONS, Aim
from fitroom.tuning.tuner.gaussian_process import Axis, Point

# The priors follow published results. With experts in RAM, MTP ranged from −24% to +28%. The expert
# cache ranged from half speed to double, and the two together showed a further gain. An overfilled
# card lost over a third of its speed with no error, which spare expert layers cure.
_AXES: tuple[Axis, ...] = (
    Axis("mtp", (), 0.3, ordered=True, half_way=2, with_others=(("moe_cache_mib", 0.35),)),
    Axis("mtp_p_min", (), 0.025, needs="mtp"),
    Axis("n_cpu_moe", (), 0.15, ordered=True, half_way=0),
    Axis("moe_cache_mib", (), 0.3, ordered=True, half_way=2),
    Axis("moe_cache_cpu_share", (), 0.15, ordered=True, needs="moe_cache_mib"),
    Axis("speculation", (), 0.015),  # n-grams gain only where an answer copies its prompt
    Axis("ubatch", (), 0.015, ordered=True),
    Axis("kv", (), 0.025),
    Axis("threads", (), 0.05, ordered=True),
    Axis("load_mode", (), 0.02),
    Axis("backend_sampling", (), 0.03),
    Axis("draft_sampling", (), 0.03, needs="mtp"),
    Axis("cuda_graph_opt", (), 0.03),
    Axis("split_mode", (), 0.25),
    Axis("engine", (), 0.15),
)
_PRIOR_STDS_FOR_AGENTS = {
    "ubatch": 0.25,
    "load_mode": 0.12,
    "mtp": 0.08,
    "moe_cache_mib": 0.15,
    "speculation": 0.12,
}
_PRIOR_STD_OF_A_DRAFT_MODEL = 0.3  # the planner counts its memory, and expects no gain from it
_USUAL_PRIOR_STD = 0.1
_AXES += tuple(
    Axis(key, (), _USUAL_PRIOR_STD)
    for key, option in OPTIONS.items()
    if option.tuner_values and all(axis.name != key for axis in _AXES)
)
NAMES = tuple(axis.name for axis in _AXES)


def axes_for(
    values: Mapping[str, Sequence[Hashable]], aim: Aim, has_draft_model: bool = False
) -> tuple[Axis, ...]:
    """Return an axis for each setting that has more than one value to choose from."""
    prior_stds = _PRIOR_STDS_FOR_AGENTS if aim is Aim.AGENT else {}
    if has_draft_model:
        prior_stds = prior_stds | {"speculation": _PRIOR_STD_OF_A_DRAFT_MODEL}
    return tuple(
        replace(
            axis,
            values=tuple(values[axis.name]),
            prior_std=prior_stds.get(axis.name, axis.prior_std),
        )
        for axis in _AXES
        if len(values.get(axis.name, ())) > 1
    )


@dataclass(frozen=True)
class Space:
    axes: tuple[Axis, ...]
    start: Point
    estimate: Callable[[Point], float | None]  # the planner's score; None for what cannot run
    sure_step: Point | None = None  # known to be faster, even where the estimate does not show it
    _logs: dict[Point, float | None] = field(default_factory=dict, init=False, repr=False)

    def expected(self, point: Point) -> float | None:
        """Return the logarithm of the planner's estimate for a point. The result is cached."""
        if point not in self._logs:
            estimate = self.estimate(point)
            self._logs[point] = math.log(estimate) if estimate else None
        return self._logs[point]

    def roughly_expected(self, point: Point) -> float:
        """Return a cheap estimate: the sum of what the planner expects of each single change."""
        base = self.expected(self.start) or 0
        singles = (self.expected(_moved(self.start, *change)) for change in enumerate(point))
        return sum(single - base for single in singles if single is not None)

    def changes(self, point: Point) -> int:
        """Return the number of settings in which a point differs from the start."""
        return apart(point, self.start)

    def includes(self, point: Point, part: Point) -> bool:
        """Return whether `point` makes every change that `part` makes."""
        return self.changes(point) == self.changes(part) + apart(point, part)

    def around(self, centre: Point) -> list[Point]:
        """Return the points that differ from `centre` in at most two settings."""
        near = list(self._steps(centre))
        far = (point for step in near for point in self._steps(step))
        return list(dict.fromkeys(map(self._normalised, (*near, *far))))

    def without(self, point: Point, place: int) -> Point:
        """Return the point with the setting at `place` turned off."""
        return self._normalised(_moved(point, place, 0))

    def _steps(self, point: Point) -> Iterator[Point]:
        for place, axis in enumerate(self.axes):
            yield from (_moved(point, place, value) for value in range(len(axis.values)))

    def _normalised(self, point: Point) -> Point:
        """Reset each setting that has no effect at this point to its starting value."""
        values = {axis.name: value for axis, value in zip(self.axes, point, strict=True)}
        return tuple(
            start if axis.needs and values.get(axis.needs) == 0 else value
            for axis, value, start in zip(self.axes, point, self.start, strict=True)
        )


def apart(one: Point, other: Point) -> int:
    """Return the number of settings in which two points differ."""
    return sum(a != b for a, b in zip(one, other, strict=True))


def _moved(point: Point, place: int, value: int) -> Point:
    return (*point[:place], value, *point[place + 1 :])
