"""The models on this computer that a chat can choose, with the fit and speed of each profile."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from fitroom.chat.conversation import ModelChoice
from fitroom.chat.model_access import ModelAccess
from fitroom.chat.wording import model_title
from fitroom.client.client import Client
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.plan import speed_words, verdict_words
from fitroom.core.task import Task
from fitroom.launch.profiles import store
from fitroom.launch.profiles.profile import AUTOMATIC, Origin
from fitroom.launch.resolve import plan_launch, resolve, this_hardware
from fitroom.models.library.collection import list_library


@dataclass(frozen=True)
class ModelRow:
    choice: ModelChoice
    profile: str = "Automatic"
    fit: str = "…"
    speed: str = ""
    is_running: bool = False


def list_models(
    client: Client, access: ModelAccess, show: Callable[[tuple[ModelRow, ...]], object], task: Task
) -> None:
    """`show` has the names first, and then again each time that a model has been planned."""
    snapshot = client.snapshot()
    running = access.running
    launch = client.state.value.launch
    # A build of llama.cpp that the user named runs the next model too. Another kind may not.
    engine = running.engine if running and launch and launch.engine.traits.tunable else None
    profiles = store.all_profiles(client.workspace.database)
    hardware = this_hardware(snapshot, task) if profiles else None
    rows: list[ModelRow] = []
    models = {}
    for entry in list_library(client.workspace, task).entries:
        if entry.status != "ready":
            continue
        model = models[entry.model.ref] = entry.model
        choice = ModelChoice(model.ref, model_title(model.name, model.quant), None, engine)
        own = store.offered(profiles, Origin.of(model, hardware)) if hardware else []
        plain = ModelRow(replace(choice, profile=AUTOMATIC if own else None))
        named = [ModelRow(replace(choice, profile=each.name), each.name) for each in own]
        default = [row for row, each in zip(named, own, strict=True) if each.is_default]
        rows += dict.fromkeys([*default, plain, *named])
    if running and launch:
        same = (row for row in rows if row.choice.ref == running.ref)
        alike = (row for row in same if running.profile in (None, row.choice.profile))
        now = next(alike, ModelRow(running, running.profile or "Automatic"))
        words = (verdict_words(launch.plan), speed_words(launch.plan))
        rows = [ModelRow(running, now.profile, *words, True), *(r for r in rows if r is not now)]
    show(tuple(rows))
    for index, row in enumerate(rows):
        task.cancel.check()
        if row.is_running:
            continue
        try:
            request = access.request_for(row.choice)
            plan = plan_launch(resolve(snapshot, request, task, models[row.choice.ref])).plan
            rows[index] = replace(row, fit=verdict_words(plan), speed=speed_words(plan))
        except Cancelled:
            raise
        except FitroomError as error:
            rows[index] = replace(row, fit=error.message)
        show(tuple(rows))
