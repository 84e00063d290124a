"""The buttons under a failure or a warning: each runs a model again, with a remedy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fitroom.client.client import Client
from fitroom.core import units
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.gauges import Alert
from fitroom.core.options import Aim
from fitroom.core.server import ServerState
from fitroom.core.task import Task
from fitroom.engines.base import COMMON_OPTIONS
from fitroom.engines.llama_cpp.updates import install_recommended, update_engine
from fitroom.launch.profiles.profile import AUTOMATIC
from fitroom.launch.request import Request
from fitroom.launch.resolve import plan_launch, resolve
from fitroom.launch.server_settings import ServerSettings, keep_port
from fitroom.measuring.update_check import check_update
from fitroom.models.library.collection import prepare_download_again
from fitroom.net.ports import free_port
from fitroom.planning.search import LEAST_AGENT_CONTEXT
from fitroom.service.protocol import Purpose

_SHORTAGES = ("spill", "swapping")


def apply_fix(
    client: Client, fix: Fix, task: Task, request: Request | None = None, alert: Alert | None = None
) -> ServerState:
    """Run `request`, or else the latest, with a remedy, and return once it is ready.

    It takes every Fix but OPEN_SETTINGS, which is the window's. `alert` is the one that offered it.
    """
    model = client.status.value.model(alert.model_key) if alert else None
    # A model that is slow for lack of memory would get the same plan again, so it steps down.
    if alert and model and alert.code in _SHORTAGES and client.step_down(alert, task):
        return client.state.value
    request = model.request if model else request or client.latest or client.last_request()
    remedy = partial(_REMEDIES.get(fix, lambda client, request, task: request), client)
    is_beside = model is not None and model.key != client.status.value.shown_key
    purpose = Purpose.RESTART if is_beside else Purpose.RUN
    restarts = fix is not Fix.OTHER_PORT
    return client.run(_required(request), task, None, remedy, restarts, purpose)


def move_port(client: Client, task: Task) -> None:
    """Listen on another port, from now on."""
    _other_port(client, Request(""), task)
    client.listen(task)


def restart_for_agents(client: Client, task: Task) -> ServerState:
    request = _required(client.last_request()).amended(aim=Aim.AGENT, context=None)
    plan = plan_launch(resolve(client.snapshot(), request, Task(task.cancel))).plan
    if plan.context < LEAST_AGENT_CONTEXT:
        message = (
            f"The model was not restarted: it can have only {units.tokens(plan.context)} tokens of "
            f"context here, and coding agents need {units.tokens(LEAST_AGENT_CONTEXT)} or more."
        )
        raise FitroomError("context_too_short", message)
    return client.run(request, task)


def _required(request: Request | None) -> Request:
    if request is None:
        raise FitroomError("no_model", "No model has run yet. Choose one on the Models page.")
    return request


def _drop_flags(client: Client, request: Request, task: Task) -> Request:
    if request.options.get("raw_flags"):
        return replace(request, options={**request.options, "raw_flags": ()})
    return replace(request, profile=AUTOMATIC)  # They came from a profile.


def _automatic_settings(client: Client, request: Request, task: Task) -> Request:
    kept = {key: value for key, value in request.options.items() if key in COMMON_OPTIONS}
    return replace(request, options=kept, profile=AUTOMATIC)


def _download_again(client: Client, request: Request, task: Task) -> Request:
    prepare_download_again(client.workspace, request.ref, task)
    return request


def _other_port(client: Client, request: Request, task: Task) -> Request:
    port = free_port(client.workspace.settings.read(ServerSettings).host)
    keep_port(client.workspace, port)
    task.tell(f"The server's port is now {port}. Give it to the programs that you connected.")
    return request


def _update_engine(client: Client, request: Request, task: Task) -> Request:
    state = client.state.value
    workspace = client.workspace
    too_old = state.failure and state.failure.code == "engine_too_old"
    outdated = too_old or (state.launch and state.launch.update_advice and not state.failure)
    newer = update_engine(workspace, task, check_update) if outdated else None
    # Any other trouble is with the kind of build, and installing chooses that afresh.
    engine = newer or install_recommended(workspace, task)
    task.tell(f"The engine is now {engine.name}.")
    return request.amended(engine=None)


_REMEDIES: dict[Fix, Callable[[Client, Request, Task], Request]] = {
    Fix.MTP_OFF: lambda client, request, task: request.amended(mtp=0),
    Fix.IMAGES_OFF: lambda client, request, task: request.amended(vision=False),
    Fix.DROP_FLAGS: _drop_flags,
    Fix.AUTOMATIC_SETTINGS: _automatic_settings,
    Fix.DOWNLOAD_AGAIN: _download_again,
    Fix.OTHER_PORT: _other_port,
    Fix.UPDATE_ENGINE: _update_engine,
}
