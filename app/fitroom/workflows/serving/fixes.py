"""The buttons under a failure or a warning: each runs a model again, with a remedy."""

from collections.abc import Callable
from dataclasses import replace

from fitroom.backends.llama_cpp.updates import install_recommended, update_engine
from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.options import Aim
from fitroom.domain.server import ServerState
from fitroom.domain.task import Task
from fitroom.engines.ports import free_port
from fitroom.launch.prepare import run_request, with_options
from fitroom.launch.recovery import step_down
from fitroom.launch.request import Request, last_request
from fitroom.launch.server_settings import ServerSettings, keep_port
from fitroom.library.collection import prepare_download_again
from fitroom.profiles.profile import AUTOMATIC
from fitroom.workflows.runtime import Runtime

_SHORTAGES = {
    "spill": FitroomError("out_of_gpu_memory", "The GPU's memory seems to be overfull."),
    "swapping": FitroomError("out_of_ram", "The computer is short of RAM."),
}


def apply_fix(
    runtime: Runtime, fix: Fix, task: Task, request: Request | None = None
) -> ServerState:
    """Run `request`, or else the latest, with a remedy. Blocks until the server is ready.

    It takes every Fix but OPEN_SETTINGS, which is the window's.
    """
    request = request or _latest(runtime)
    with runtime.server.expecting():
        replans_server = fix is Fix.REPLAN and request is runtime.server.launched
        if replans_server and (state := _relieve_running_server(runtime, task)):
            return state
        if remedy := _REMEDIES.get(fix):
            request = remedy(runtime, request, task)
        return run_request(runtime, request, task)


def restart_for_agents(runtime: Runtime, task: Task) -> ServerState:
    request = runtime.server.launched or _latest(runtime)
    return run_request(runtime, with_options(request, aim=Aim.AGENT, context=None), task)


def _latest(runtime: Runtime) -> Request:
    if request := runtime.server.request or last_request(runtime.workspace):
        return request
    raise FitroomError("no_model", "No model has run yet. Choose one on the Models page.")


def _relieve_running_server(runtime: Runtime, task: Task) -> ServerState | None:
    """A server that is slow for lack of memory would get the same plan again, so step down."""
    server = runtime.server
    launch = server.state.value.launch
    for alert in runtime.gauges.state.value.warnings:
        if launch and (shortage := _SHORTAGES.get(alert.code)):
            smaller = step_down(runtime.workspace, launch, shortage, task, server.discount)
            if smaller:
                task.tell(smaller[1])
                return server.start(smaller[0], task)
    return None


def _drop_flags(runtime: Runtime, request: Request, task: Task) -> Request:
    if request.options.raw_flags:
        return replace(request, options=replace(request.options, raw_flags=()))
    return replace(request, profile=AUTOMATIC)  # then they came from a profile


def _download_again(runtime: Runtime, request: Request, task: Task) -> Request:
    prepare_download_again(runtime.workspace, request.ref, task)
    return request


def _other_port(runtime: Runtime, request: Request, task: Task) -> Request:
    port = free_port(runtime.workspace.settings.read(ServerSettings).host)
    keep_port(runtime.workspace, port)
    task.tell(f"The server's port is now {port}. Give it to the programs that you connected.")
    return request


def _update_engine(runtime: Runtime, request: Request, task: Task) -> Request:
    failure, workspace = runtime.server.state.value.failure, runtime.workspace
    newer = update_engine(workspace, task) if failure and failure.code == "engine_too_old" else None
    # Any other trouble is with the kind of build, and installing chooses that afresh.
    engine = newer or install_recommended(workspace, task)
    task.tell(f"The engine is now {engine.name}.")
    return with_options(request, engine=None)


_REMEDIES: dict[Fix, Callable[[Runtime, Request, Task], Request]] = {
    Fix.MTP_OFF: lambda runtime, request, task: with_options(request, mtp=0),
    Fix.IMAGES_OFF: lambda runtime, request, task: with_options(request, vision=False),
    Fix.DROP_FLAGS: _drop_flags,
    Fix.DOWNLOAD_AGAIN: _download_again,
    Fix.OTHER_PORT: _other_port,
    Fix.UPDATE_ENGINE: _update_engine,
}
