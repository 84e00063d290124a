"""The launch that a model would get, worked out without installing or downloading anything."""

from dataclasses import dataclass
from pathlib import Path

from fitroom.backends.llama_cpp.backend import plan_argv, plan_model, with_defaults
from fitroom.backends.llama_cpp.calibration import load_calibration
from fitroom.backends.llama_cpp.selection import current_engine
from fitroom.backends.registry import plan_other
from fitroom.domain.engine import Capabilities, Engine
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan
from fitroom.domain.task import Task
from fitroom.hardware.machine import load_machine, scan
from fitroom.launch.profiles import resolve_options
from fitroom.library.find import find_model
from fitroom.library.shapes import read_shape
from fitroom.planning.planner import longest_context
from fitroom.planning.recommend import bottlenecks
from fitroom.profiles.profile import AUTOMATIC
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class PlanPreview:
    title: str
    plan: Plan
    argv: list[str]
    longest_context: int | None = None
    bottlenecks: tuple[str, ...] = ()


def preview(
    workspace: Workspace,
    ref: str,
    options: LaunchOptions,
    task: Task,
    profile: str | None = None,
    machine_file: Path | None = None,
) -> PlanPreview:
    """On a described machine, this one's engine and default profile count only if named."""
    described = load_machine(machine_file) if machine_file else None

    def engine_for(options: LaunchOptions) -> Engine | None:
        return (
            None if described and not options.engine else current_engine(workspace, options, task)
        )

    def elsewhere(options: LaunchOptions, profile: str | None) -> PlanPreview | None:
        other = plan_other(workspace, ref, options, task, described, profile)
        return PlanPreview(other.model.name, other.plan, other.argv) if other else None

    if other := elsewhere(options, profile):
        return other
    model = find_model(workspace, ref, task)
    engine = engine_for(options)
    machine = described or scan(workspace, task, engine)
    profile = profile or (AUTOMATIC if described else None)
    asked, options = options, resolve_options(workspace, model, machine, options, profile, task)
    if other := elsewhere(options, None):  # the profile names another kind of engine
        return other
    if (options.engine, options.rpc) != (asked.engine, asked.rpc):
        engine = engine_for(options)
        machine = described or scan(workspace, task, engine)
    plan = plan_model(workspace, model, options, task, engine, machine, confirm=not described)
    longest = longest_context(
        machine,
        read_shape(workspace, model, task),
        with_defaults(workspace, options),
        engine.capabilities if engine else Capabilities(),
        load_calibration(workspace, machine, engine),
    )
    argv = plan_argv(model, options, engine, plan)
    return PlanPreview(
        f"{model.name} ({model.quant})", plan, argv, longest, bottlenecks(machine, plan)
    )
