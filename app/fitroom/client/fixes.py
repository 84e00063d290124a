"""The buttons under a failure or a warning: each runs a model again, with a remedy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fitroom.core import units
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.gauges import Alert
from fitroom.core.options import Aim
from fitroom.core.server import ServerState
from fitroom.core.task import Task
from fitroom.engines.base import COMMON_OPTIONS
from fitroom.engines.llama_cpp.updates import install_recommended, update_engine
from fitroom.launch.pool import Pool
from fitroom.launch.profiles.profile import AUTOMATIC
from fitroom.launch.recovery import step_down
from fitroom.launch.request import Request
from fitroom.launch.resolve import plan_launch, resolve
from fitroom.launch.server_settings import ServerSettings, keep_port
from fitroom.models.library.collection import prepare_download_again
from fitroom.net.ports import free_port
from fitroom.planning.search import LEAST_AGENT_CONTEXT

_SHORTAGES = {
    "spill": FitroomError("out_of_gpu_memory", "The GPU's memory seems to be overfull."),
    "swapping": FitroomError("out_of_ram", "The computer is short of RAM."),
}


def apply_fix(
    pool: Pool, fix: Fix, task: Task, request: Request | None = None, alert: Alert | None = None
) -> ServerState:
    """Run `request`, or else the latest, with a remedy. Blocks until the server is ready.

    It takes every Fix but OPEN_SETTINGS, which is the window's. `alert` is the one that offered it.
    """
    launch = pool.server.state.value.launch
    # A server that is slow for lack of memory would get the same plan again, so step down.
    if launch and alert and (shortage := _SHORTAGES.get(alert.code)):
        smaller = step_down(pool.workspace, launch, shortage, task, pool.with_server_memory_freed)
        if smaller:
            task.tell(smaller[1])
            return pool.replace_launch(smaller[0], task)
    remedy = partial(_REMEDIES.get(fix, lambda pool, request, task: request), pool)
    return pool.run(_required(request or pool.latest or pool.last_request()), task, remedy=remedy)


def restart_for_agents(pool: Pool, task: Task) -> ServerState:
    request = _required(pool.last_request()).amended(aim=Aim.AGENT, context=None)
    plan = plan_launch(resolve(pool.snapshot(), request, Task(task.cancel))).plan
    if plan.context < LEAST_AGENT_CONTEXT:
        message = (
            f"The model was not restarted: it can have only {units.tokens(plan.context)} tokens of "
            f"context here, and coding agents need {units.tokens(LEAST_AGENT_CONTEXT)} or more."
        )
        raise FitroomError("context_too_short", message)
    return pool.run(request, task)


def _required(request: Request | None) -> Request:
    if request is None:
        raise FitroomError("no_model", "No model has run yet. Choose one on the Models page.")
    return request


def _drop_flags(pool: Pool, request: Request, task: Task) -> Request:
    if request.options.get("raw_flags"):
        return replace(request, options={**request.options, "raw_flags": ()})
    return replace(request, profile=AUTOMATIC)  # then they came from a profile


def _automatic_settings(pool: Pool, request: Request, task: Task) -> Request:
    kept = {key: value for key, value in request.options.items() if key in COMMON_OPTIONS}
    return replace(request, options=kept, profile=AUTOMATIC)


def _download_again(pool: Pool, request: Request, task: Task) -> Request:
    prepare_download_again(pool.workspace, request.ref, task)
    return request


def _other_port(pool: Pool, request: Request, task: Task) -> Request:
    port = free_port(pool.workspace.settings.read(ServerSettings).host)
    keep_port(pool.workspace, port)
    task.tell(f"The server's port is now {port}. Give it to the programs that you connected.")
    return request


def _update_engine(pool: Pool, request: Request, task: Task) -> Request:
    state = pool.server.state.value
    workspace = pool.workspace
    too_old = state.failure and state.failure.code == "engine_too_old"
    outdated = too_old or (state.launch and state.launch.update_advice and not state.failure)
    newer = update_engine(workspace, task) if outdated else None
    # Any other trouble is with the kind of build, and installing chooses that afresh.
    engine = newer or install_recommended(workspace, task)
    task.tell(f"The engine is now {engine.name}.")
    return request.amended(engine=None)


_REMEDIES: dict[Fix, Callable[[Pool, Request, Task], Request]] = {
    Fix.MTP_OFF: lambda pool, request, task: request.amended(mtp=0),
    Fix.IMAGES_OFF: lambda pool, request, task: request.amended(vision=False),
    Fix.DROP_FLAGS: _drop_flags,
    Fix.AUTOMATIC_SETTINGS: _automatic_settings,
    Fix.DOWNLOAD_AGAIN: _download_again,
    Fix.OTHER_PORT: _other_port,
    Fix.UPDATE_ENGINE: _update_engine,
}
