"""Finds a model on this data folder's server, whoever started it, or has it started."""

from contextlib import suppress
from pathlib import Path

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.core.options import OPTIONS
from fitroom.core.task import Progress, Task
from fitroom.launch.control import RunningServer, ServedModel
from fitroom.launch.controlled import status_of
from fitroom.launch.pool import Pool
from fitroom.launch.request import Request
from fitroom.storage.workspace import Workspace


def served_already(
    workspace: Workspace, request: Request | None, cancel: Cancel
) -> ServedModel | None:
    """The model with the options that are asked for. Without a request, the current one."""
    server = RunningServer.find(workspace)
    if server is None:
        return None
    try:
        status = server.status(cancel)
    except FitroomError:  # it is stopping, or of another version
        cancel.check()
        return None
    usable = (each for each in status.models if each.endpoint)
    return next(
        (m for m in usable if (_satisfies(m, request) if request else m.loaded.is_current)), None
    )


def have_served(pool: Pool, request: Request | None, task: Task) -> ServedModel:
    """If no server is running, `pool` becomes it, until it is closed."""
    served = served_already(pool.workspace, request, task.cancel)
    if served:
        return served
    server = RunningServer.find(pool.workspace)
    if server and not (request and (request.options or request.amendments or request.profile)):
        task.report(Progress("Loading the model"))
        # It may fit beside the current one. What is not in the library has to be fetched first.
        model_id = server.load(request.ref if request else None, task.cancel)
        if model_id:
            request = Request(model_id)
            served = served_already(pool.workspace, request, task.cancel)
            if served:
                return served
    is_elsewhere = pool.use_any_server()
    pool.run(request or usual_request(pool), task)
    served = served_already(pool.workspace, None, task.cancel) if is_elsewhere else None
    served = served or status_of(pool).current
    if served:
        return served
    raise FitroomError("stopped", "The server has been stopped.")


def id_on_server(workspace: Workspace, name: str, cancel: Cancel) -> str:
    """A path, for one, may mean something else in the server's own folder."""
    served = served_already(workspace, Request(name), cancel)
    return served.loaded.id if served else name


def usual_request(pool: Pool) -> Request:
    return pool.last_request() or Request(pool.names.default().model.ref)


def _satisfies(served: ServedModel, request: Request) -> bool:
    launch = served.loaded.launch
    started = served.request or Request("")
    names = (served.loaded.id, launch.model.ref, started.ref)
    is_same = request.ref.casefold() in (name.casefold() for name in names) or _is_same_file(
        request.ref, launch.model.path
    )
    if not is_same or (request.profile and request.profile != started.profile):
        return False
    if launch.engine.traits.has_own_address and not request.engine:
        return False  # a prompt leaves this computer only where that is asked for
    given = {**request.options, **request.amendments}
    engine = given.pop("engine", None)
    if engine:
        named = engine in (launch.engine.name, launch.options.engine)
        if not (named or _is_same_file(engine, next(iter(launch.engine.server), None))):
            return False
    return all(
        value in (getattr(launch.options, key), getattr(launch.plan.options, key))
        for key, value in given.items()
        if key in OPTIONS
    )


def _is_same_file(text: str, other: Path | str | None) -> bool:
    with suppress(OSError, ValueError):
        return other is not None and Path(text).samefile(other)
    return False
