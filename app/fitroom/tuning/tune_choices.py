"""The models and engines that the Tune page offers."""

from dataclasses import dataclass
from pathlib import Path

from fitroom.client.client import Client
from fitroom.core.task import Task
from fitroom.engines.registry import known_engines
from fitroom.launch.request import last_request
from fitroom.models.library.collection import list_library


@dataclass(frozen=True)
class TunableModel:
    title: str
    ref: str
    engine: str | None = None  # where the ref is another engine's own name for a model


@dataclass(frozen=True)
class Choices:
    models: tuple[TunableModel, ...]
    engines: tuple[str, ...]


def tune_choices(client: Client, task: Task) -> Choices:
    engines = tuple(engine.name for engine in known_engines(client.workspace, task))
    return Choices(tunable_models(client, task), engines)


def tunable_models(client: Client, task: Task) -> tuple[TunableModel, ...]:
    """Return the models that are ready to run. The one that runs, or ran last, comes first."""
    workspace = client.workspace
    models = {}
    launch = client.state.value.launch
    if launch:
        model = launch.model
        is_ours = launch.engine.traits.tunable
        engine = None if is_ours or model.path else launch.options.engine
        models[model.ref] = TunableModel(f"{model.name} {model.quant}".strip(), model.ref, engine)
    last = last_request(workspace)
    ready = [entry for entry in list_library(workspace, task).entries if entry.status == "ready"]
    for entry in sorted(ready, key=lambda entry: not last or entry.model.ref != last.ref):
        models.setdefault(entry.model.ref, TunableModel(entry.title, entry.model.ref))
    if last and not launch and last.ref not in models and Path(last.ref).is_file():
        models = {last.ref: TunableModel(Path(last.ref).stem, last.ref)} | models
    return tuple(models.values())
