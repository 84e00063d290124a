"""Tries a new engine build on the latest model, before that build becomes the default."""

from fitroom.core.engine import Engine
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.server import Launch
from fitroom.core.task import Task
from fitroom.engines.llama_cpp.builds import make_default
from fitroom.engines.llama_cpp.calibration import record_check
from fitroom.engines.llama_cpp.plain_settings import PLAIN
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.request import last_request
from fitroom.launch.resolve import confirmed_launch, resolve, resolve_again
from fitroom.launch.step_back import WRONG_ANSWERS
from fitroom.measuring import short_check
from fitroom.measuring.private_engine import temporary_server
from fitroom.measuring.short_check import CheckResult, CheckSize
from fitroom.process.programs import running_programs
from fitroom.storage.workspace import Workspace


def check_update(workspace: Workspace, old: Engine, new: Engine, task: Task) -> None:
    """Raise an error if even plain settings fail on the new build, where the old build works.

    A model that is running, or that does not fit now, is not loaded. The new build is then checked
    when it first starts a model, and the old one is there to go back to.
    """
    if not short_check.is_enabled():
        return
    launch = _latest_launch(workspace, new, task)
    size = short_check.size_for(launch) if launch else None
    if launch is None or size is None or _is_running(launch):
        return
    planned = _run(workspace, launch, size, task)
    if planned and planned.passed:
        record_check(workspace, launch, passed=True)
        return
    changes = {key: value for setting in PLAIN for key, value in setting.changes.items()}
    quiet = Task(task.cancel)
    snapshot = Snapshot(workspace, usual_engine=new.name)
    context = resolve_again(snapshot, launch, quiet, **changes)
    plain = _run(workspace, confirmed_launch(workspace, context, quiet), size, task)
    if plain and plain.passed:
        return  # The model's next start finds the setting at fault.
    earlier = _latest_launch(workspace, old, task)
    before = _run(workspace, earlier, size, task) if earlier else None
    if before and (plain is None or before.is_clearly_better_than(plain)):
        make_default(workspace, old.name)  # Without a default, the newest build would be used.
        trouble = "writes nonsense" if plain else "does not run"
        raise FitroomError(
            WRONG_ANSWERS if plain else "engine_broken",
            f"{launch.model.name} {trouble} on {new.name}, so the default engine stays {old.name}.",
        )


def _is_running(launch: Launch) -> bool:
    return any(str(launch.model.path) in program.arguments for program in running_programs())


def _latest_launch(workspace: Workspace, engine: Engine, task: Task) -> Launch | None:
    """Return the latest model's launch on this engine, if the model is here and fits now."""
    request = last_request(workspace)
    if request is None:
        return None
    quiet = Task(task.cancel)
    try:
        context = resolve(Snapshot(workspace, usual_engine=engine.name), request, quiet)
        if context.engine.name != engine.name or context.model.path is None:
            return None
        launch = confirmed_launch(workspace, context, quiet)
    except Cancelled:
        raise
    except FitroomError:
        return None  # The model has gone, which says nothing about the engine.
    return launch if launch.plan.verdict.in_memory else None


def _run(workspace: Workspace, launch: Launch, size: CheckSize, task: Task) -> CheckResult | None:
    """Return the check's result, or None if the engine fails."""
    try:
        with temporary_server(workspace, launch, task) as server:
            return short_check.run_check(server.endpoint, size, task)
    except Cancelled:
        raise
    except FitroomError:
        return None
