"""The settings that the tuner varies, and how far the planner is usually wrong about each."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from fitroom.core.options import OPTIONS, Aim
from fitroom.tuning.tuner.belief import Axis

# The priors follow published results: MTP from −24% to +28% with experts in RAM, and the expert
# cache from half speed to double, with a further gain that only the two together showed. An
# overfilled card lost over a third of its speed with no error, which spare expert layers cure.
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
    """An axis for each setting that has more than one value to choose from."""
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
