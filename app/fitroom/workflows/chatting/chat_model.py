"""What a chat may ask of its model: to start, to hold more, or to see."""

from dataclasses import dataclass, replace
from typing import Any

from fitroom.backends.llama_cpp.backend import plan_model
from fitroom.domain import units
from fitroom.domain.engine import Kind
from fitroom.domain.plan import Plan, Verdict
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.hardware.machine import scan
from fitroom.launch.prepare import run_request, with_options
from fitroom.launch.recovery import without
from fitroom.launch.request import Request, last_request
from fitroom.library.shapes import read_shape
from fitroom.workflows.runtime import Runtime

_ROOM_FOR_AN_ANSWER = 1.25


@dataclass(frozen=True)
class Restart:
    """The running model with other wishes, and what that would cost."""

    request: Request
    plan: Plan
    cost: str


def last_model(runtime: Runtime) -> Request | None:
    return runtime.server.launched or last_request(runtime.workspace)


def start_last_model(runtime: Runtime, task: Task) -> None:
    if last := last_model(runtime):
        run_request(runtime, last, task)


def longer_context(runtime: Runtime, needed_tokens: int, task: Task) -> Restart | None:
    """A context with room for `needed_tokens` and an answer, if the model and memory allow one."""
    launch = runtime.server.state.value.launch
    if launch is None or launch.engine.kind is not Kind.LLAMA_CPP:  # others plan their own memory
        return None
    longest = read_shape(runtime.workspace, launch.model, task).context_length
    context = launch.plan.context * 2
    while context < needed_tokens * _ROOM_FOR_AN_ANSWER:
        context *= 2
    context = min(context, longest)
    if context <= max(launch.plan.context, needed_tokens):
        return None
    return _replanned(runtime, launch, task, context=context)


def with_vision(runtime: Runtime, task: Task) -> Restart | None:
    """The same launch with the projector, if there is room for it."""
    launch = runtime.server.state.value.launch
    if launch is None or (projector := launch.model.projector) is None:
        return None
    offer = _replanned(runtime, launch, task, vision=True)
    if offer is None or not offer.plan.vision:
        return None
    if projector.path is None and projector.size_bytes:
        download = units.file_size(projector.size_bytes)
        return replace(offer, cost=f"a download of {download}, and {offer.cost}")
    return offer


def _replanned(runtime: Runtime, launch: Launch, task: Task, **changes: Any) -> Restart | None:
    # What the tuner chose was for the old sizes, so the planner chooses again.
    options = replace(without(launch.options, launch.tuned), **changes)
    machine = runtime.server.discount(scan(runtime.workspace, task, launch.engine))
    plan = plan_model(runtime.workspace, launch.model, options, task, launch.engine, machine)
    paging = plan.verdict is Verdict.DISK and launch.plan.verdict is not Verdict.DISK
    if paging or plan.verdict is Verdict.NO:
        return None
    asked = runtime.server.launched or Request(launch.model.ref, launch.options)
    request = with_options(asked, **dict.fromkeys(sorted(launch.tuned)) | changes)
    return Restart(request, plan, _cost(launch.plan, plan))


def _cost(before: Plan, after: Plan) -> str:
    def held_mib(plan: Plan) -> int:
        return plan.ram_used_mib + sum(device.used_mib for device in plan.devices)

    more_mib = held_mib(after) - held_mib(before)
    cost = f"{units.memory(more_mib)} more memory" if more_mib > 0 else "no more memory"
    if before.decode_tps and after.decode_tps and after.decode_tps < before.decode_tps * 0.95:
        cost += f" and about {1 - after.decode_tps / before.decode_tps:.0%} of the speed"
    return cost
