"""What a newer llama.cpp would do for a launch: load its model at all, or run it faster."""

from collections.abc import Callable
from dataclasses import replace

from fitroom.core.engine import Capabilities
from fitroom.core.plan import Plan
from fitroom.core.server import Launch, PlanContext

# The first build that loads each architecture, for those that came after the checked build.
ARCHITECTURE_BUILDS = {"flint": 11804, "inkling2_loop": 12600}
_HOW = "Update the engine on the Engines page, or with `fitroom engine update`."
_CLEAR_GAIN = 1.1  # smaller ones are within the estimate's own error
_CLEAR_PROMPT_GAIN = 1.5


def too_old(capabilities: Capabilities, architecture: str) -> str | None:
    """Return a warning if the build is too old to load this architecture."""
    needed = ARCHITECTURE_BUILDS.get(architecture, 0)
    build = capabilities.build
    if build is None or build >= needed:
        return None
    return f"This model needs llama.cpp b{needed} or later, and the engine is b{build}. {_HOW}"


def faster_if_updated(launch: Launch, plan: Callable[[PlanContext], Plan]) -> str | None:
    """Return a note if a current build would be clearly faster.

    The launch is planned again for a current build, so every feature the planner knows is weighed.
    """
    if not launch.engine.installed:
        return None
    has = launch.engine.capabilities
    # An update keeps the kind of build, so it sees the same devices and instructions.
    current = Capabilities(rpc=has.rpc, vectorised=has.vectorised, gpus=has.gpus, vector=has.vector)
    # Both sides are estimates, since only one of them can have been measured.
    same = replace(
        launch,
        options=replace(launch.options, context=launch.options.context or launch.plan.context),
        calibration=replace(launch.calibration, observations=()),
    )
    now = plan(same)
    then = plan(replace(same, engine=replace(launch.engine, capabilities=current)))
    if not then.verdict.in_memory:
        return None
    writing = _gain(now.decode_tps, then.decode_tps)
    reading = _gain(now.prefill_tps, then.prefill_tps)
    if writing >= _CLEAR_GAIN:
        return f"A newer engine should write about {writing - 1:.0%} faster. {_HOW}"
    if reading >= _CLEAR_PROMPT_GAIN and writing >= 1:
        return f"A newer engine should read prompts about {reading:.1f} times as fast. {_HOW}"
    return None


def _gain(before: float | None, after: float | None) -> float:
    return after / before if before and after else 1.0
