"""Downloads a model to where an engine will look for it."""

from fitroom.core.errors import FitroomError
from fitroom.core.model import Model
from fitroom.core.task import Task
from fitroom.engines.registry import backend_for
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.profiles.profile import AUTOMATIC
from fitroom.launch.request import Request
from fitroom.launch.resolve import resolve_choices
from fitroom.models.find import find_model
from fitroom.models.library.pull import pull
from fitroom.storage.workspace import Workspace


def pull_for_engine(
    workspace: Workspace, ref: str, engine: str | None, vision: bool, task: Task
) -> Model:
    """Download a model in the form that an engine needs, and return it."""
    backend = backend_for(workspace, engine)
    if backend.traits.fetches_models:
        message = f"{engine} fetches its own models, so there is nothing for Fitroom to pull."
        raise FitroomError("unsupported_engine", message)
    # Ask the hub again, since the publisher may have replaced a file that is in our library.
    model = find_model(workspace, ref, task, fresh=True) if backend.traits.tunable else None
    if model and not engine:
        return pull(workspace, model, task, vision)
    request = Request(ref, {"engine": engine, "vision": vision}, AUTOMATIC)
    context = resolve_choices(Snapshot(workspace), request, task, model)
    return backend.fetch(workspace, context, task, pull)
