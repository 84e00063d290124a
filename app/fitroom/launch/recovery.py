"""What to run after an engine has failed: the same plan, or a smaller one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from fitroom.backends.llama_cpp.backend import plan_model
from fitroom.backends.llama_cpp.calibration import record_shortfall
from fitroom.backends.llama_cpp.selection import current_engine
from fitroom.domain import units
from fitroom.domain.engine import Kind
from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.machine import Machine
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan, Verdict
from fitroom.domain.server import Launch
from fitroom.domain.task import Choice, Question, Task, answer_unattended
from fitroom.hardware.machine import scan
from fitroom.storage.workspace import Workspace

# The wishes that cost memory, as the user knows them. Those that buy speed go before the rest.
SPEED_WISHES = {
    "n_cpu_moe": "the experts in RAM",
    "gpu_layers": "the layers on the GPU",
    "tensor_split": "the split between cards",
    "moe_cache_mib": "the expert cache",
    "ubatch": "the batch size",
    "mtp": "MTP",
    "load_mode": "the way of loading",
}
ROOM_WISHES = {"kv": "the KV cache type", "slots": "the slots", "context": "the context"}
_SHORT_OF = {"out_of_gpu_memory": "gpu", "mtp_failed": "gpu", "out_of_ram": "ram"}
_NOISE_MIB = 128  # what a desktop's use of a card moves by
_STEP = 0.9  # after an error of our own, plan for this share of what did not fit
_LEAST_CONTEXT = 4096
_CHANGES: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("n_cpu_moe", "layers with their experts in RAM", str),
    ("gpu_layers", "layers on the GPU", str),
    ("mtp_draft", "MTP draft tokens", str),
    ("moe_cache_mib", "expert cache", units.memory),
    ("ubatch", "batch size", str),
    ("load_mode", "loading", str),
    ("kv", "KV cache", str),
    ("slots", "slots", str),
    ("context", "context", units.tokens),
)


def without(options: LaunchOptions, names: Iterable[str]) -> LaunchOptions:
    """The wishes with these left to the planner."""
    cleared: dict[str, Any] = dict.fromkeys(names)
    return replace(options, **cleared)


def step_down(
    workspace: Workspace,
    launch: Launch,
    failure: FitroomError,
    task: Task,
    discount: Callable[[Machine], Machine] | None = None,
) -> tuple[Launch, str] | None:
    """A smaller launch and what changed, or None where memory is not the trouble.

    It raises where memory is short and nothing smaller may run. `discount` is for an engine that
    still runs: its shortage is only suspected, so the calibration learns nothing from it.
    """
    if launch.engine.kind is not Kind.LLAMA_CPP:
        return None
    machine = _machine_now(workspace, launch, task)
    machine = discount(machine) if discount else machine
    taken = _taken_by_others(launch, machine)
    short_of = _SHORT_OF.get(failure.code) or ("gpu" if taken else None)
    if short_of is None:
        killed = failure.code == "engine_killed"
        return _for_less_ram(workspace, launch, machine, failure, task) if killed else None
    our_error = not taken and launch.plan.verdict is not Verdict.NO
    room = _squeezed(machine, launch.plan, short_of) if our_error else machine
    cause = " ".join(filter(None, (failure.message, taken)))
    options = without(launch.options, launch.tuned)

    def smaller_with(options: LaunchOptions) -> Plan | None:
        if our_error and short_of == "gpu":
            options = replace(options, reserve_mib=0)  # it lies outside the squeezed room already
        for context in _contexts(options, launch.plan):
            asked = replace(options, context=context)
            plan = plan_model(workspace, launch.model, asked, task, launch.engine, room)
            if plan.verdict is not Verdict.NO and _use(plan, short_of) < _use(
                launch.plan, short_of
            ):
                return plan
        return None

    if (plan := smaller_with(options)) is None:
        options, plan = _unpinned(options, launch.plan, smaller_with, failure, cause, task)
    if our_error and short_of == "gpu" and not launch.plan.raw_flags and not discount:
        record_shortfall(workspace, machine, launch)  # a raw flag may take memory unknown to us
    smaller = Launch(launch.model, options, launch.engine, plan, machine)
    for_now = " This lasts until the model is started again." if taken else ""
    return smaller, f"{cause} Fitroom changed the plan: {changes(launch.plan, plan)}.{for_now}"


def changes(old: Plan, new: Plan) -> str:
    said = [
        f"{words} {show(getattr(old, name))} → {show(getattr(new, name))}"
        for name, words, show in _CHANGES
        if getattr(old, name) != getattr(new, name)
    ]
    for short_of, words in (("gpu", "GPU memory"), ("ram", "RAM")):
        if (before := _use(old, short_of)) > (after := _use(new, short_of)):
            said.append(f"{words} {units.memory(before)} → {units.memory(after)}")
    return "; ".join(said)


def _for_less_ram(
    workspace: Workspace, launch: Launch, machine: Machine, failure: FitroomError, task: Task
) -> tuple[Launch, str] | None:
    """Anybody may kill an engine, so RAM is blamed only if the plan no longer fits in it."""
    old = launch.plan
    if old.ram_used_mib <= machine.ram_free_mib:
        return None
    options = without(launch.options, launch.tuned)
    asked = replace(options, context=old.context)
    plan = plan_model(workspace, launch.model, asked, task, launch.engine, machine)
    if plan.verdict is Verdict.NO or plan.ram_used_mib >= old.ram_used_mib:
        return None
    notice = f"{failure.message} Fitroom changed the plan: {changes(old, plan)}."
    return Launch(launch.model, options, launch.engine, plan, machine), notice


def _unpinned(
    options: LaunchOptions,
    old: Plan,
    smaller_with: Callable[[LaunchOptions], Plan | None],
    failure: FitroomError,
    cause: str,
    task: Task,
) -> tuple[LaunchOptions, Plan]:
    """Give up values that the user set, with their consent."""
    for names in (SPEED_WISHES, SPEED_WISHES | ROOM_WISHES):
        pinned = [words for name, words in names.items() if getattr(options, name) is not None]
        if pinned and (plan := smaller_with(without(options, names))):
            text = (
                f"{cause} It would fit if Fitroom could change what you set "
                f"({', '.join(pinned)}): {changes(old, plan)}."
            )
            if task.ask is answer_unattended:
                raise FitroomError(failure.code, text, Fix.REPLAN, failure.detail)
            try:
                task.ask(Question(failure.code, text, (Choice("replan", Fix.REPLAN.label),)))
            except FitroomError as refusal:
                refusal.detail = failure.detail
                raise
            return without(options, names), plan
    message = f"{cause} No smaller plan fits: close other programs, or choose a smaller quant."
    raise FitroomError(failure.code, message, failure.fix, failure.detail)


def _machine_now(workspace: Workspace, launch: Launch, task: Task) -> Machine:
    # Without NVML, free memory is known only from the engine's device list: ask for a new one.
    again = current_engine(workspace, launch.options, task)
    same = again is not None and again.server == launch.engine.server
    return scan(workspace, task, again if same else launch.engine)


def _taken_by_others(launch: Launch, machine: Machine) -> str:
    """A sentence, if another program has taken room that the plan counted on."""
    then = {gpu.id: gpu.free_mib for gpu in launch.machine.gpus} if launch.machine else {}
    now = {gpu.id: gpu.free_mib for gpu in machine.gpus}
    for device in launch.plan.devices:
        free = now.get(device.id, device.used_mib)
        lost = then.get(device.id, device.used_mib) - free
        if lost > _NOISE_MIB and device.used_mib + _NOISE_MIB > free:
            return f"Another program has taken {units.memory(lost)} of the {device.name}."
    return ""


def _squeezed(machine: Machine, plan: Plan, short_of: str) -> Machine:
    if short_of == "ram":
        free_mib = int(min(machine.ram_free_mib, plan.ram_used_mib) * _STEP)
        return replace(machine, ram_free_mib=free_mib)
    used = {device.id: int(device.used_mib * _STEP) for device in plan.devices}
    gpus = (
        replace(gpu, free_mib=min(gpu.free_mib, used.get(gpu.id, gpu.free_mib)))
        for gpu in machine.gpus
    )
    return replace(machine, gpus=tuple(gpus))


def _contexts(options: LaunchOptions, old: Plan) -> Iterator[int]:
    context = options.context or old.context
    yield context
    while options.context is None and (context := context // 2) >= _LEAST_CONTEXT:
        yield context


def _use(plan: Plan, short_of: str) -> int:
    return plan.ram_used_mib if short_of == "ram" else sum(d.used_mib for d in plan.devices)
