"""Plans a load beside the other models, and decides by memory which of them must make way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from fitroom.core.errors import FitroomError
from fitroom.core.machine import Machine
from fitroom.core.plan import Plan
from fitroom.core.server import Launch
from fitroom.core.task import Progress, Task
from fitroom.engines.registry import backend_of
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.closing import closing_advice
from fitroom.launch.free_memory import MemoryUse, least_free, machine_after
from fitroom.launch.prepare import Fetched, plan_fetched, require_fit
from fitroom.launch.resolve import plan_launch, resolve
from fitroom.service.scheduler import Neighbour, PlanningJob, Stage
from fitroom.storage.workspace import Workspace

T = TypeVar("T")
# A model loads beside others if it keeps this share of the speed, and of the weights on a GPU,
# that it would have alone. One that the user runs gives up next to nothing.
_SHARE_ON_REQUEST = 0.85
_SHARE_FOR_THE_USER = 0.99
_SMALL_BYTES = 4_000_000_000
_SMALL_SHARE = 0.25  # Of the largest model that is loaded.


def plan_load(
    workspace: Workspace,
    fetched: Fetched,
    job: PlanningJob,
    uses: Mapping[str, MemoryUse],
    task: Task,
) -> tuple[Launch, list[str]]:
    """Return a launch, and the keys of the models that must leave before it can start.

    It raises where the load is sure to fail, so that nothing is unloaded for it. `uses` has the
    memory of each of the job's neighbours.
    """
    machine_without = partial(_machine_without, job.neighbours, uses)
    if job.neighbours:
        task.report(Progress("Planning"))
        launch, leaving = _plan_beside(workspace, fetched, job, machine_without)
        if leaving:
            backend_of(launch.engine).check_can_load(launch)
            advice = closing_advice(Snapshot(workspace), launch)
            if advice:
                task.tell(advice)
            return launch, [neighbour.key for neighbour in leaving]
    launch = plan_fetched(workspace, fetched, task, partial(machine_without, ()))
    _require_engine(launch)
    return launch, []


def models_to_evict(
    movable: Sequence[T], plan_without: Callable[[Sequence[T]], Plan], share: float
) -> list[T]:
    """Return as few of `movable` as will do, taking them in their order.

    The new model must keep `share` of what it would have alone. With 0, it need only be in memory.
    """
    alone = plan_without(movable)

    def will_do(leaving: Sequence[T]) -> bool:
        plan = plan_without(leaving)
        return plan.verdict.in_memory and (not share or _keeps_share(plan, alone, share))

    count = next((n for n in range(len(movable)) if will_do(movable[:n])), len(movable))
    leaving = list(movable[:count])
    # A small model need not go if a large one after it has to go anyway.
    for early in leaving[:-1]:
        fewer = [other for other in leaving if other is not early]
        if will_do(fewer):
            leaving = fewer
    return leaving


def _plan_beside(
    workspace: Workspace,
    fetched: Fetched,
    job: PlanningJob,
    machine_without: Callable[[Sequence[Neighbour], Machine], Machine],
) -> tuple[Launch, list[Neighbour]]:
    replaced = [each for each in job.neighbours if each.must_leave]
    movable = [each for each in job.neighbours if each.may_leave and not each.must_leave]
    scans = []

    def with_all_gone(machine: Machine) -> Machine:
        scans.append(machine)
        return machine_without(replaced + movable, machine)

    snapshot = Snapshot(workspace, with_all_gone, usual_engine=fetched.usual_engine)
    alone = plan_launch(resolve(snapshot, fetched.request, Task(job.cancel), fetched.model))
    _require_engine(alone)
    kept = [each.launch.model.name for each in job.neighbours if not each.may_leave]
    if kept and not alone.plan.verdict.in_memory:
        message = (
            f"There is no room for {alone.model.name} beside the pinned {', '.join(kept)}. Unpin "
            "that on the Server page, or unload it with `fitroom stop MODEL`."
        )
        raise FitroomError("pinned", message)
    require_fit(snapshot, alone)
    # A profile may have had the machine scanned by another engine too, which names cards its way.
    now = next((scan for scan in scans if _cards(scan) == _cards(alone.machine)), alone.machine)

    def launch_without(leaving: Sequence[Neighbour]) -> Launch:
        return plan_launch(replace(alone, machine=machine_without([*replaced, *leaving], now)))

    share = _share_to_keep(alone, job)
    evicted = models_to_evict(movable, lambda leaving: launch_without(leaving).plan, share)
    return launch_without(evicted), replaced + evicted


def _machine_without(
    neighbours: Sequence[Neighbour],
    uses: Mapping[str, MemoryUse],
    leaving: Sequence[Neighbour],
    machine: Machine,
) -> Machine:
    """Return what is free without these models, both now and once the promised loads are done."""
    running = [each for each in neighbours if each.stage is not Stage.MAKING_ROOM]
    promised = [each for each in neighbours if each not in running and each not in leaving]
    restarting = [each for each in running if each.restart_with and each not in leaving]

    def view(gone: set[str], coming: Sequence[Launch]) -> Machine:
        freed = [uses[each.key] for each in running if each.key in gone]
        staying = [uses[each.key] for each in running if each.key not in gone]
        staying += [MemoryUse(launch, is_loading=True) for launch in coming]
        return machine_after(machine, freed, staying)

    gone = {each.key for each in leaving}
    gone_later = gone | {key for each in promised for key in each.evicting}
    gone_later |= {each.key for each in restarting}
    coming = [each.restart_with or each.launch for each in promised + restarting]
    return least_free(view(gone, ()), view(gone_later, coming))


def _share_to_keep(launch: Launch, job: PlanningJob) -> float:
    """An embedding model, or a small one that a program asks for, pushes nothing out.

    It runs on the processor instead.
    """
    if launch.shape is not None and launch.shape.purpose == "embedding":
        return 0
    if job.is_by_user:
        return _SHARE_FOR_THE_USER
    largest = max(each.launch.model.size_bytes for each in job.neighbours)
    is_small = launch.model.size_bytes <= min(_SMALL_BYTES, largest * _SMALL_SHARE)
    return 0 if is_small else _SHARE_ON_REQUEST


def _keeps_share(plan: Plan, alone: Plan, share: float) -> bool:
    def on_gpus(plan: Plan) -> int:
        return sum(device.weights_mib for device in plan.devices)

    return (
        plan.context >= alone.context
        and on_gpus(plan) >= share * on_gpus(alone)
        and (plan.decode_tps or 0) >= share * (alone.decode_tps or 0)
    )


def _require_engine(launch: Launch) -> None:
    if not launch.engine.installed:
        message = "No engine is installed yet. Install one with `fitroom engine install`."
        raise FitroomError("no_engine", message)


def _cards(machine: Machine) -> list[str]:
    return [gpu.id for gpu in machine.gpus]
