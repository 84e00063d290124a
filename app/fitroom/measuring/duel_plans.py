"""Decides whether to time the plans with and without the expert cache, and estimates how long."""

from fitroom.core.errors import FitroomError
from fitroom.core.server import Launch, PlanContext
from fitroom.launch.resolve import plan_launch
from fitroom.measuring.timing import CACHE_WARMUP_TOKENS, Method
from fitroom.measuring.trial import trial_method
from fitroom.planning.inputs import places_layers
from fitroom.planning.sums import sums_of

_SIZE_STEP_MIB = 16
_TRIAL_BUDGET_S = 300  # a duel's runs are as long as those of a tuning run with this budget
_LOADED_BYTES_PER_S = 1e9
_LONG_PROMPTS = 1.2  # the factor by which the long prompts lengthen a duel


def cache_size_mib(context: PlanContext, share: float = 1.0) -> int:
    """Return a share of the fastest cache that the card and RAM have room for.

    The planner keeps experts on the card in the room that a smaller cache leaves, so the shares
    from 0 to 1 lead from the static placement to that split.
    """
    best_mib = plan_launch(context, moe_cache_mib=None).plan.best_cache_mib
    return int(best_mib * share) // _SIZE_STEP_MIB * _SIZE_STEP_MIB


def largest_cache(context: PlanContext) -> int | None:
    """Return the size in MiB of the fastest cache, or None if the planner chooses it anyway.

    The planner's own size is better, because it follows the free memory.
    """
    automatic = plan_launch(context, moe_cache_mib=None).plan
    return None if automatic.options.moe_cache_mib else automatic.best_cache_mib


def is_duel_worthwhile(launch: Launch) -> bool:
    """Return whether the plan's cache is a guess, or was left out though it may be faster."""
    plan = launch.plan
    if plan.rests_on_guess:
        return True
    if not _can_duel(launch) or plan.measured or plan.options.moe_cache_mib:
        return False
    cached = plan_launch(launch, context=plan.context, moe_cache_mib=plan.best_cache_mib).plan
    if not (cached.options.moe_cache_mib and cached.verdict.in_memory and cached.decode_tps):
        return False
    return cached.decode_tps > (plan.decode_tps or 0)


def duel_settings(launch: Launch) -> tuple[str, ...]:
    """Return the keys that a duel varies. Unlike the tuner, it keeps a profile's values."""
    if not _can_duel(launch):
        message = (
            "A duel compares the plans with and without the expert cache. That needs experts that "
            "do not all fit on the GPU, an engine with the cache, and no setting of yours for the "
            "cache or the GPU layers. Tuning without --duel works for any model."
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
    """Return whether some experts are in RAM, and the cache is left to the planner."""
    given = launch.options
    plan = launch.plan
    can_cache = launch.engine.traits.tunable and launch.engine.capabilities.expert_cache
    if not (can_cache and plan.devices and plan.options.n_cpu_moe):
        return False
    return given.moe_cache_mib is None and not places_layers(given, sums_of(launch.known_shape))
