"""The launch that a model would get, worked out without installing or downloading anything."""

from dataclasses import dataclass
from pathlib import Path

from fitroom.domain.engine import Capabilities, Engine
from fitroom.domain.plan import Plan
from fitroom.domain.task import Task
from fitroom.domain.wishes import Wishes
from fitroom.planning.planner import longest_context
from fitroom.planning.recommend import bottlenecks
from fitroom.profiles.profile import AUTOMATIC
from fitroom.storage.workspace import Workspace
from fitroom.workflows.fetching.find import find_model
from fitroom.workflows.fitting.calibration import load_calibration
from fitroom.workflows.fitting.plan import plan_argv, plan_model, with_defaults
from fitroom.workflows.fitting.scan import load_machine, scan
from fitroom.workflows.fitting.shapes import read_shape
from fitroom.workflows.installing.engines import current_engine
from fitroom.workflows.other_engines.backends import plan_other
from fitroom.workflows.tuning.profiles import resolve_wishes


@dataclass(frozen=True)
class Preview:
    title: str
    plan: Plan
    argv: list[str]
    longest_context: int | None = None
    bottlenecks: tuple[str, ...] = ()


def preview(
    workspace: Workspace,
    ref: str,
    wishes: Wishes,
    task: Task,
    profile: str | None = None,
    machine_file: Path | None = None,
) -> Preview:
    """On a described machine, this one's engine and default profile count only if named."""
    described = load_machine(machine_file) if machine_file else None

    def engine_for(wishes: Wishes) -> Engine | None:
        return None if described and not wishes.engine else current_engine(workspace, wishes, task)

    def elsewhere(wishes: Wishes, profile: str | None) -> Preview | None:
        other = plan_other(workspace, ref, wishes, task, described, profile)
        return Preview(other.model.name, other.plan, other.argv) if other else None

    if other := elsewhere(wishes, profile):
        return other
    model = find_model(workspace, ref, task)
    engine = engine_for(wishes)
    machine = described or scan(workspace, task, engine)
    profile = profile or (AUTOMATIC if described else None)
    asked, wishes = wishes, resolve_wishes(workspace, model, machine, wishes, profile, task)
    if other := elsewhere(wishes, None):  # the profile names another kind of engine
        return other
    if (wishes.engine, wishes.rpc) != (asked.engine, asked.rpc):
        engine = engine_for(wishes)
        machine = described or scan(workspace, task, engine)
    plan = plan_model(workspace, model, wishes, task, engine, machine, confirm=not described)
    longest = longest_context(
        machine,
        read_shape(workspace, model, task),
        with_defaults(workspace, wishes),
        engine.capabilities if engine else Capabilities(),
        load_calibration(workspace, machine, engine),
    )
    argv = plan_argv(model, wishes, engine, plan)
    return Preview(f"{model.name} ({model.quant})", plan, argv, longest, bottlenecks(machine, plan))
