"""A projector or a draft model that the user names by its file."""

from dataclasses import replace
from pathlib import Path

from fitroom.backends.snapshot import Snapshot
from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.model import Model, ModelFile
from fitroom.domain.server import PlanContext
from fitroom.domain.speculation import METHODS
from fitroom.domain.task import Task
from fitroom.models.facts import read_facts
from fitroom.storage.files import full_path

_METHOD_BY_ARCHITECTURE = {"dflash": "draft-dflash", "eagle3": "draft-eagle3"}


def with_shape(snapshot: Snapshot, context: PlanContext, task: Task) -> PlanContext:
    """The context with the shape of every file that its launch would load."""
    model, options, draft = context.model, context.options, None
    if options.projector:
        model = replace(model, projector=_file(snapshot, options.projector))
        options = replace(options, vision=True)
    if options.draft_model:
        file = _file(snapshot, options.draft_model)
        facts = snapshot.remember(("facts", file), lambda: read_facts(Path(file.name)))
        if facts.role == "mtp_head":
            model = replace(model, mtp_head=file)
            mtp = options.draft_tokens if options.mtp is None else options.mtp
            options = replace(options, draft_model=None, draft_tokens=None, mtp=mtp)
        else:
            draft = snapshot.shape(Model(file.name, Path(file.name).stem, "", (file,)), task)
            methods = options.speculation
            if not any(METHODS[name].drafts_from == "file" for name in methods):
                methods += (_METHOD_BY_ARCHITECTURE.get(facts.architecture, "draft-simple"),)
            options = replace(options, draft_model=file.name, speculation=methods)
    shape = snapshot.shape(model, task)
    if draft:  # the same object each time, since the planner keeps its sums by identity
        shape = snapshot.remember((id(shape), id(draft)), lambda: replace(shape, draft=draft))
    return replace(context, model=model, options=options, shape=shape)


def _file(snapshot: Snapshot, name: str) -> ModelFile:
    def look() -> ModelFile:
        if not (path := full_path(name)).is_file():
            raise FitroomError("missing_file", f"There is no file {path}.", Fix.DROP_FLAGS)
        return ModelFile(str(path), path.stat().st_size, path=path)

    return snapshot.remember(("file", name), look)
