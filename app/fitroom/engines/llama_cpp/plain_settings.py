"""The settings that can be given up when an engine crashes or answers wrongly, and in what order.

Those that go back to the engine's own defaults come first. The cautious ones go beyond its
defaults, and are slow. Within each group the likeliest and the cheapest to lose come first.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from fitroom.core.calibration import GivenUp
from fitroom.core.model import Model
from fitroom.core.options import LaunchOptions, chosen
from fitroom.core.plan import Plan, Verdict
from fitroom.core.server import PlanContext
from fitroom.planning.devices import NO_GPU
from fitroom.planning.identity import digest
from fitroom.planning.inputs import UBATCH

_SMALL_MICRO_BATCH = 16  # Below 32 tokens, the engine reads a prompt much as it writes an answer.


@dataclass(frozen=True)
class PlainSetting:
    """One way to make a plan plainer."""

    name: str
    changes: Mapping[str, Any]  # The options that make it so.
    # It returns what a plan uses in its place, in words that follow "with". That is "" if the
    # plan is plain in this respect already.
    in_use: Callable[[Plan], str]
    remedy: str  # These words follow "Fitroom runs it".


def _kv_cache(plan: Plan) -> str:
    options = plan.options
    types = dict.fromkeys((options.kv_k or options.kv, options.kv_v or options.kv))
    named = [name for name in types if name and name != "f16"]
    return f"the {' and '.join(named)} KV cache" if named else ""


def _drafting(plan: Plan) -> str:
    return " and ".join(f"the speculation {name}" for name in plan.options.speculation)


def _micro_batch(plan: Plan, unless: int) -> str:
    size = plan.options.ubatch or UBATCH
    return "" if size == unless else f"a micro-batch of {size:,}"


def _if(condition: object, words: str) -> str:
    return words if condition else ""


PLAIN = (
    PlainSetting(
        "kv",
        {"kv": "f16", "kv_k": None, "kv_v": None},
        _kv_cache,
        "with the f16 KV cache",
    ),
    PlainSetting(
        "micro-batch",
        {"ubatch": UBATCH},
        lambda plan: _micro_batch(plan, unless=UBATCH),
        f"with a micro-batch of {UBATCH}",
    ),
    PlainSetting(
        "speculation",
        {"speculation": (), "draft_model": None},
        _drafting,
        "without that speculation",
    ),
    PlainSetting(
        "expert cache",
        {"moe_cache_mib": 0},
        lambda plan: _if(plan.options.moe_cache_mib, "the expert cache"),
        "without the expert cache",
    ),
    PlainSetting("mtp", {"mtp": 0}, lambda plan: _if(plan.mtp_draft, "MTP"), "without MTP"),
    PlainSetting(
        "split mode",
        {"split_mode": "layer"},
        lambda plan: _if(
            plan.options.split_mode in ("row", "tensor"),
            f"the split mode {plan.options.split_mode}",
        ),
        "with the split mode layer",
    ),
    PlainSetting(
        "load mode",
        {"load_mode": "mmap"},
        lambda plan: _if(
            plan.options.load_mode not in (None, "mmap"), f"the load mode {plan.options.load_mode}"
        ),
        "with the load mode mmap",
    ),
)
CAUTIOUS = (
    PlainSetting(
        "repacking",
        {"repack": False},
        lambda plan: _if(plan.options.repack and plan.verdict is not Verdict.GPU, "repacking"),
        "without repacking",
    ),
    PlainSetting(
        "flash attention",
        {"flash_attention": False},
        lambda plan: _if(plan.options.flash_attention is not False, "flash attention"),
        "without flash attention",
    ),
    PlainSetting(
        "prompts on the GPU",
        {"op_offload": False},
        lambda plan: _if(
            plan.verdict is Verdict.SPLIT and plan.options.op_offload is not False,
            "its prompts on the GPU",
        ),
        "with its prompts on the processor, which reads them more slowly",
    ),
    PlainSetting(
        "small micro-batch",
        {"ubatch": _SMALL_MICRO_BATCH},
        lambda plan: _micro_batch(plan, unless=_SMALL_MICRO_BATCH),
        f"with a micro-batch of {_SMALL_MICRO_BATCH}, which reads prompts more slowly",
    ),
)
WITHOUT_GPU = PlainSetting(
    "GPU",
    {"devices": (NO_GPU,), "engine_fit": False},
    lambda plan: _if(plan.devices, "the GPU"),
    "on the processor alone, which is much slower",
)
SETTINGS = {setting.name: setting for setting in (*PLAIN, *CAUTIOUS, WITHOUT_GPU)}


def model_key(model: Model) -> str:
    """Return a key for the model's files, which is the same by whatever name it is asked for."""
    return digest([(PurePosixPath(file.name).name, file.size_bytes) for file in model.files])


def values_of(setting: PlainSetting, options: LaunchOptions) -> str:
    """Return the values that the options give to a setting, in a form that can be stored."""
    return repr([getattr(options, key) for key in setting.changes])


def without_given_up(context: PlanContext) -> tuple[LaunchOptions, tuple[str, ...]]:
    """Return the options without what has failed for this model before, and the reasons."""
    options = context.options
    reasons = []
    for entry in _given_up(context):
        setting = SETTINGS.get(entry.setting)
        if setting:
            options = replace(options, **setting.changes)
        reasons.append(entry.reason)
    return options, tuple(reasons)


def _given_up(context: PlanContext) -> Iterator[GivenUp]:
    """A value of the user's stands. One from a default profile stands unless it was what failed."""
    if not context.calibration.given_up:
        return
    key = model_key(context.model)
    given = chosen(context.options).keys()
    entries = {e.setting: e for e in context.calibration.given_up if e.model_key == key}
    for name, setting in SETTINGS.items():
        if name in entries:
            keys = given & setting.changes.keys()
            has_failed = values_of(setting, context.options) == entries[name].values
            if not keys or (keys <= context.inherited and has_failed):
                yield entries[name]
    yield from (entry for entry in entries.values() if entry.engine == context.engine.name)
