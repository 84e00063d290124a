"""The launch that a model would get, worked out without installing or downloading anything."""

from dataclasses import dataclass

from fitroom.core.server import Launch
from fitroom.core.task import Task
from fitroom.engines.command.published import published_lead
from fitroom.engines.registry import backend_of
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.closing import closing_advice
from fitroom.launch.request import Request
from fitroom.launch.resolve import command_of, confirmed_launch, plan_launch, resolve
from fitroom.planning.recommend import bottlenecks


@dataclass(frozen=True)
class PlanPreview:
    launch: Launch
    argv: tuple[str, ...]
    longest_context: int | None
    bottlenecks: tuple[str, ...]
    update_advice: str | None  # it is also among the bottlenecks, or the plan's warnings

    @classmethod
    def of(cls, snapshot: Snapshot, launch: Launch) -> "PlanPreview":
        """Describe a planned launch: its command, its longest context and what slows it."""
        held_back = bottlenecks(launch.machine, launch.plan) if launch.engine.traits.tunable else ()
        closing = closing_advice(snapshot, launch)
        if closing:
            held_back = (closing, *held_back)
        longest = backend_of(launch.engine).longest_context(launch)
        advice = backend_of(launch.engine).update_advice(launch)
        if advice and advice not in launch.plan.warnings:
            held_back = (*held_back, advice)
        lead = published_lead(launch)
        if lead:
            held_back = (*held_back, lead)
        return cls(launch, command_of(launch), longest, held_back, advice)


def preview(snapshot: Snapshot, request: Request, task: Task) -> PlanPreview:
    """Plan a request. Unless the machine is only described, confirm the plan for launch."""
    context = resolve(snapshot, request, task)
    if snapshot.described:
        return PlanPreview.of(snapshot, plan_launch(context))
    return PlanPreview.of(snapshot, confirmed_launch(snapshot.workspace, context, task))
