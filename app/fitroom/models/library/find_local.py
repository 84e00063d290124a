"""The models in a folder or a file that the user names, whether or not the library lists it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from fitroom.core.errors import FitroomError
from fitroom.core.model import Model, Repository
from fitroom.core.task import Progress, Task
from fitroom.models.catalogue import mtp_advice
from fitroom.models.gguf.header import Landmarks
from fitroom.models.hub.listing import NOT_ON_THEIR_OWN, distinct_labels, some_of
from fitroom.models.library.facts import read_facts
from fitroom.models.library.index import Index, KnownFile, examine
from fitroom.models.library.local import OLLAMA_ONLY, LocalModel, local_models
from fitroom.models.library.stores import ADDED, Found, Store, find_files, stat_file
from fitroom.models.names import comparable_name, read_name
from fitroom.storage.file_names import typable_name
from fitroom.storage.workspace import Workspace

_MAX_COMPANION_BYTES = 8_000_000_000
_MAX_NEIGHBOURS = 100  # whose headers are read in search of a companion
_NOT_MODELS = {
    "projector": "a vision projector, which lets a model see images",
    "mtp_head": "an MTP head, which drafts tokens for a model",
    "other": "an adapter, an importance matrix, a draft model or a vocabulary",
}


def list_local(workspace: Workspace, path: Path, task: Task) -> Repository:
    """Return the usable models in a folder or a file, with notes about the others."""
    notes: list[str] = []
    found = _models_at(workspace, path, task, notes)
    usable = sorted((m for m in found if not m.problem), key=lambda m: m.model.size_bytes)
    problems = [local.problem for local in found if local.problem]
    if not usable:
        raise problems[0] if problems else FitroomError("no_gguf", f"{path} holds no GGUF model.")
    notes += [problem.message for problem in problems]
    for local in usable:
        if local.shards[0].facts.ollama_only:
            notes.append(f"{local.model.name}: {OLLAMA_ONLY}")
        elif not local.has_mtp:
            advice = mtp_advice(local.model)
            if advice:
                notes.append(advice)
    models = _labelled([local.model for local in usable], path)
    alone = len(models) == 1
    return Repository(
        typable_name(path),
        models[0].name if alone else typable_name(path.name),
        models,
        summary=typable_name(path),
        live=True,
        notes=tuple(dict.fromkeys(notes)),
        chosen=models[0].ref if alone else None,
    )


def local_model(workspace: Workspace, path: Path, task: Task) -> Model:
    """Return the only model in a folder or a file, or raise an error if there are several."""
    repository = list_local(workspace, path, task)
    if len(repository.models) > 1:
        message = f"{path} holds several models. Name one, such as {repository.models[0].ref}."
        raise FitroomError("quant_needed", message)
    for note in repository.notes:
        task.tell(note)
    return repository.models[0]


def _labelled(models: list[Model], folder: Path) -> tuple[Model, ...]:
    """Give each model a quant label that tells it from the others."""
    if len(models) == 1:
        return tuple(models)
    names = [
        read_name(typable_name((model.files[0].path or folder).relative_to(folder).as_posix()))
        for model in models
    ]
    mixed = len({comparable_name(model.name) for model in models}) > 1
    pairs = zip(names, models, strict=True)
    labels = distinct_labels(
        [replace(name, quant=f"{m.name} {m.quant}" if mixed else m.quant) for name, m in pairs]
    )
    return tuple(replace(m, quant=label) for m, label in zip(models, labels, strict=True))


def _models_at(workspace: Workspace, path: Path, task: Task, notes: list[str]) -> list[LocalModel]:
    known = Index(workspace.database).files()
    store = Store(ADDED, path)
    landmarks: Landmarks = {}

    def examined(files: Iterable[Found]) -> list[KnownFile]:
        results = []
        for found in files:
            task.cancel.check()
            task.report(Progress("Reading the files' headers"))
            before = known.get(found.path)
            found = replace(found, title=found.title or (before.title if before else None))
            results.append(examine(found, before, landmarks))
        return results

    files = examined(find_files(store, task.cancel, notes.append))
    others = [k for k in known.values() if k.facts.role in _NOT_MODELS and not k.forgotten]
    others = [file for file in others if file.is_unchanged()]
    if not path.is_dir():
        if not files:
            error = read_facts(path).error or ("not_gguf", f"{path} is not a file.")
            raise FitroomError(*error)
        kind = _NOT_MODELS.get(files[0].facts.role)
        if kind:
            raise FitroomError("not_a_model", f"{path} is not a model. It is {kind}.")
        if not files[0].facts.error:
            others += examined(_neighbours(path, store))
    left_out = [typable_name(file.path.name) for file in files if file.facts.role == "other"]
    if left_out:
        notes.append(f"{NOT_ON_THEIR_OWN}: {some_of(left_out)}.")
    return local_models(files, others)


def _neighbours(path: Path, store: Store) -> list[Found]:
    names: list[str] = []
    with suppress(OSError):
        names = [file.name for file in path.parent.iterdir() if file.suffix.lower() == ".gguf"]
    names.sort(key=lambda name: (read_name(name).role == "model", name))
    found = (stat_file(path.with_name(name), store) for name in names if name != path.name)
    small = (file for file in found if file and file.size_bytes <= _MAX_COMPANION_BYTES)
    return list(islice(small, _MAX_NEIGHBOURS))
