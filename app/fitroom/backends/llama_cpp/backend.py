"""Plans one launch on this machine, and checks the plan against the engine's own accounting."""

from dataclasses import dataclass, replace
from typing import ClassVar

from fitroom.backends.llama_cpp.accounting import counted_mib
from fitroom.backends.llama_cpp.calibration import load_calibration, record_corrections
from fitroom.backends.llama_cpp.command import model_arguments
from fitroom.domain.engine import Capabilities, Engine
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan
from fitroom.domain.server import Launch
from fitroom.domain.shape import Shape
from fitroom.domain.task import Progress, Task
from fitroom.hardware.machine import scan
from fitroom.library.shapes import read_shape
from fitroom.planning import planner
from fitroom.planning.replay import corrections
from fitroom.storage.workspace import Workspace

_NOT_YET_INSTALLED = Engine("llama.cpp", ("llama-server",), Capabilities())
_MOST_CONFIRMATIONS = 2  # a corrected plan places things anew, so it is checked once more


@dataclass(frozen=True)
class PlanSettings:
    SECTION: ClassVar[str] = "planning"
    reserve_mib: int | None = None  # None is 512, or 1,024 on Windows


def with_defaults(workspace: Workspace, options: LaunchOptions) -> LaunchOptions:
    saved_mib = workspace.settings.read(PlanSettings).reserve_mib
    if options.reserve_mib is not None or saved_mib is None:
        return options
    return replace(options, reserve_mib=max(saved_mib, 0))


def plan_model(
    workspace: Workspace,
    model: Model,
    options: LaunchOptions,
    task: Task,
    engine: Engine | None = None,
    machine: Machine | None = None,
    confirm: bool = False,
) -> Plan:
    shape = read_shape(workspace, model, task)
    machine = machine or scan(workspace, task, engine)
    options = with_defaults(workspace, options)
    plan = _calibrated_plan(workspace, machine, shape, options, engine)
    if not (confirm and engine):
        return plan
    for _ in range(_MOST_CONFIRMATIONS):
        if not _learn_from_engine(
            workspace, machine, shape, Launch(model, options, engine, plan), task
        ):
            break
        earlier, plan = plan, _calibrated_plan(workspace, machine, shape, options, engine)
        if plan == earlier:
            break
    return plan


def plan_argv(model: Model, options: LaunchOptions, engine: Engine | None, plan: Plan) -> list[str]:
    """The command for reading. A real launch adds its address, its key and its logging."""
    engine = engine or _NOT_YET_INSTALLED
    return [*engine.server, *model_arguments(Launch(model, options, engine, plan))]


def _calibrated_plan(
    workspace: Workspace,
    machine: Machine,
    shape: Shape,
    options: LaunchOptions,
    engine: Engine | None,
) -> Plan:
    capabilities = (engine or _NOT_YET_INSTALLED).capabilities
    calibration = load_calibration(workspace, machine, engine)
    return planner.plan(machine, shape, options, capabilities, calibration)


def _learn_from_engine(
    workspace: Workspace, machine: Machine, shape: Shape, launch: Launch, task: Task
) -> bool:
    """Store how its count differs from ours, so that every screen shows the corrected figure."""
    plan = launch.plan
    if not plan.devices or plan.engine_fits or launch.options.rpc:
        return False
    task.report(Progress("Checking the plan with the engine"))
    if not (counted := counted_mib(launch, task.cancel)):
        return False
    found = corrections(machine, shape, launch.options, launch.engine.capabilities, plan, counted)
    record_corrections(workspace, machine, shape, launch, found)
    return True
