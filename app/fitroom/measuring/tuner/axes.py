"""The settings that the tuner varies, and how far the planner is usually wrong about each."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from fitroom.domain.options import OPTIONS, Aim
from fitroom.measuring.tuner.belief import Axis

# The priors follow published results: MTP from −24% to +28% with experts in RAM, and the expert
# cache from half speed to double, with a further gain that only the two together showed. An
# overfilled card lost over a third of its speed with no error, which spare expert layers cure.
_AXES: tuple[Axis, ...] = (
    Axis("mtp", (), 0.3, ordered=True, half_way=2, with_others=(("moe_cache_mib", 0.35),)),
    Axis("mtp_p_min", (), 0.025, needs="mtp"),
    Axis("n_cpu_moe", (), 0.15, ordered=True, half_way=0),
    Axis("moe_cache_mib", (), 0.3, ordered=True, half_way=2),
    Axis("ubatch", (), 0.015, ordered=True),
    Axis("kv", (), 0.025),
    Axis("threads", (), 0.05, ordered=True),
    Axis("load_mode", (), 0.02),
    Axis("split_mode", (), 0.25),
    Axis("engine", (), 0.15),
)
_PRIOR_STDS_FOR_AGENTS = {"ubatch": 0.25, "load_mode": 0.12, "mtp": 0.08, "moe_cache_mib": 0.15}
_USUAL_PRIOR_STD = 0.1
_AXES += tuple(
    Axis(key, (), _USUAL_PRIOR_STD)
    for key, option in OPTIONS.items()
    if option.tuner_values and all(axis.name != key for axis in _AXES)
)
NAMES = tuple(axis.name for axis in _AXES)


def axes_for(values: Mapping[str, Sequence[Hashable]], aim: Aim) -> tuple[Axis, ...]:
    """An axis for each setting that has more than one value to choose from."""
    prior_stds = _PRIOR_STDS_FOR_AGENTS if aim is Aim.AGENT else {}
    return tuple(
        replace(
            axis,
            values=tuple(values[axis.name]),
            prior_std=prior_stds.get(axis.name, axis.prior_std),
        )
        for axis in _AXES
        if len(values.get(axis.name, ())) > 1
    )
