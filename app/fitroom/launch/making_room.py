"""Decides by memory which models can stay when another is wanted."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from fitroom.core.errors import FitroomError
from fitroom.core.machine import Machine
from fitroom.core.plan import Plan
from fitroom.core.server import Launch
from fitroom.launch.freed_memory import with_ram_kept, without_server
from fitroom.launch.roster import Resident

T = TypeVar("T")
_NEARLY = 0.85  # of the speed, and of the weights on a GPU, that it would have alone
_HELPER_BYTES = 4_000_000_000
_HELPER_SHARE = 0.25  # of the largest model that is loaded


def machine_after(
    machine: Machine, leaving: Sequence[Resident], residents: Sequence[Resident]
) -> Machine:
    for resident in residents:
        state = resident.keeper.state.value
        if resident in leaving:
            machine = without_server(machine, state, resident.keeper.held())
        elif resident.holds_memory:
            machine = with_ram_kept(machine, state)
    return machine


def is_helper(launch: Launch, loaded: Sequence[Launch]) -> bool:
    """Such a model runs on the processor rather than push the main one out."""
    largest = max((other.model.size_bytes for other in loaded), default=0)
    is_small = launch.model.size_bytes <= min(_HELPER_BYTES, largest * _HELPER_SHARE)
    return is_small or bool(launch.shape and launch.shape.purpose == "embedding")


def who_must_leave(
    movable: Sequence[T], plan_without: Callable[[Sequence[T]], Plan], helper: bool
) -> list[T]:
    """`movable` is in the order in which they should go. As few go as will do."""
    alone = plan_without(movable)

    def will_do(leaving: Sequence[T]) -> bool:
        plan = plan_without(leaving)
        return plan.verdict.in_memory and (helper or _is_nearly_as_good(plan, alone))

    counts = (count for count in range(len(movable)) if will_do(movable[:count]))
    leaving = list(movable[: next(counts, len(movable))])
    for early in leaving[:-1]:  # a small one need not go if a large one has to anyway
        fewer = [other for other in leaving if other is not early]
        if will_do(fewer):
            leaving = fewer
    return leaving


def no_room(name: str, pinned: Sequence[str]) -> FitroomError:
    message = (
        f"There is no room for {name} beside the pinned {', '.join(pinned)}. Unpin that on the "
        "Server page, or unload it with `fitroom stop MODEL`."
    )
    return FitroomError("pinned", message)


def _is_nearly_as_good(plan: Plan, alone: Plan) -> bool:
    def on_gpus(plan: Plan) -> int:
        return sum(device.weights_mib for device in plan.devices)

    return (
        plan.context >= alone.context
        and on_gpus(plan) >= _NEARLY * on_gpus(alone)
        and (plan.decode_tps or 0) >= _NEARLY * (alone.decode_tps or 0)
    )
