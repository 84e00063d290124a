"""Which llama.cpp a command uses: the one named, the default, the user's own, or a new one."""

from contextlib import suppress
from pathlib import Path

from fitroom.domain.engine import Engine
from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.task import Task
from fitroom.domain.wishes import Wishes
from fitroom.engines.llama_cpp.builds import known_builds, probe_build
from fitroom.engines.llama_cpp.probe import probe
from fitroom.storage.workspace import Workspace


def installed_engines(workspace: Workspace, task: Task) -> tuple[Engine, ...]:
    """Every llama.cpp that starts, the default first."""
    engines = []
    for build in known_builds(workspace):
        with suppress(FitroomError):
            engines.append(probe_build(workspace, build, task.cancel))
        task.cancel.check()
    return tuple(engines)


def current_engine(workspace: Workspace, wishes: Wishes, task: Task) -> Engine | None:
    if wishes.engine and ("/" in wishes.engine or "\\" in wishes.engine):
        return probe(Path(wishes.engine), task.cancel, cache=workspace.cache)
    return next(iter(installed_engines(workspace, task)), None)


def ensure_engine(
    workspace: Workspace, wishes: Wishes, task: Task, needs_mtp: bool = False
) -> Engine:
    if engine := current_engine(workspace, wishes, task):
        return engine
    raise FitroomError("engine_missing", "No engine is installed.", Fix.UPDATE_ENGINE)
