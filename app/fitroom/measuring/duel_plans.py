"""Decides whether to time the plans with and without the expert cache, and estimates how long."""

from fitroom.core.errors import FitroomError
from fitroom.core.options import ALL_LAYERS
from fitroom.core.plan import Plan
from fitroom.core.server import Launch, PlanContext
from fitroom.launch.resolve import plan_launch
from fitroom.measuring.timing import CACHE_WARMUP_TOKENS, Method
from fitroom.measuring.trial import trial_method
from fitroom.planning.inputs import places_experts
from fitroom.planning.sums import sums_of

_SIZE_STEP_MIB = 16
_USABLE_ROOM = 0.95  # the cache needs some buffers of its own
_TRIAL_BUDGET_S = 300  # a duel's runs are as long as those of a tuning run with this budget
_LOADED_BYTES_PER_S = 1e9
_LONG_PROMPTS = 1.2  # the factor by which the long prompts lengthen a duel


def cache_room_mib(context: PlanContext, share: float = 1.0) -> int:
    """Return a share of the GPU memory that is left for a cache when every expert is in RAM."""
    automatic = plan_launch(context, n_cpu_moe=None, moe_cache_mib=None).plan
    room_mib = automatic.options.moe_cache_mib
    if not room_mib:
        bare = plan_launch(context, n_cpu_moe=ALL_LAYERS, moe_cache_mib=0).plan
        room_mib = int((_vram_mib(automatic) - _vram_mib(bare)) * _USABLE_ROOM)
    return max(int(room_mib * share) // _SIZE_STEP_MIB * _SIZE_STEP_MIB, 0)


def largest_cache(context: PlanContext) -> int | None:
    """Return the size in MiB of the largest cache, or None if the planner chooses a cache anyway.

    The planner's own size is better, because it follows the free memory.
    """
    automatic = plan_launch(context, n_cpu_moe=None, moe_cache_mib=None).plan
    return None if automatic.options.moe_cache_mib else cache_room_mib(context)


def is_duel_worthwhile(launch: Launch) -> bool:
    """Return whether the plan's cache is a guess, or was left out though it may be faster."""
    plan = launch.plan
    if plan.rests_on_guess:
        return True
    if not _can_duel(launch) or plan.measured or plan.options.moe_cache_mib:
        return False
    cached = plan_launch(launch, context=plan.context, moe_cache_mib=cache_room_mib(launch)).plan
    if not (cached.options.moe_cache_mib and cached.verdict.in_memory and cached.decode_tps):
        return False
    return cached.decode_tps > (plan.decode_tps or 0)


def duel_settings(launch: Launch) -> tuple[str, ...]:
    """Return the keys that a duel varies. Unlike the tuner, it keeps a profile's values."""
    if not _can_duel(launch):
        message = (
            "A duel compares the plans with and without the expert cache. That needs experts that "
            "do not all fit on the GPU, an engine with the cache, and no setting of yours for the "
            "cache or the layers. Tuning without --duel works for any model."
        )
        raise FitroomError("no_duel", message)
    has_mtp = launch.options.mtp is None and launch.known_shape.mtp_layers
    return ("moe_cache_mib", "mtp") if has_mtp else ("moe_cache_mib",)


def duel_method(launch: Launch) -> Method:
    return trial_method(launch.options.aim, launch.plan, _TRIAL_BUDGET_S)


def duel_seconds(launch: Launch, load_s: float | None = None) -> float:
    """Estimate a duel's length. `load_s` is how long the model took to load, if known."""
    plan = launch.plan
    method = duel_method(launch)
    loads = 1 + len(duel_settings(launch))
    written = CACHE_WARMUP_TOKENS + method.warmup_tokens + method.runs * method.tokens
    running_s = written / (plan.decode_tps or 1)
    running_s += method.runs * method.prompt_tokens / (plan.prefill_tps or 1)
    load_s = load_s or launch.model.size_bytes / _LOADED_BYTES_PER_S
    # The last load is the server's own, after the duel.
    return loads * (load_s + running_s) * _LONG_PROMPTS + load_s


def _can_duel(launch: Launch) -> bool:
    """Return whether some experts are in RAM, and their placement is left to the planner."""
    given = launch.options
    plan = launch.plan
    can_cache = launch.engine.traits.tunable and launch.engine.capabilities.expert_cache
    if not (can_cache and plan.devices and plan.options.n_cpu_moe):
        return False
    return given.moe_cache_mib is None and not places_experts(given, sums_of(launch.known_shape))


def _vram_mib(plan: Plan) -> int:
    return sum(device.used_mib for device in plan.devices)
