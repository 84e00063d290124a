"""What a model needs beside its weights: a projector, a draft model or embedding settings."""

from dataclasses import replace
from pathlib import Path

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.model import Model, ModelFile
from fitroom.core.server import PlanContext
from fitroom.core.shape import Shape
from fitroom.core.speculation import METHODS
from fitroom.core.task import Task
from fitroom.engines.snapshot import Snapshot
from fitroom.models.library.facts import Facts, read_facts
from fitroom.storage.files import full_path

_METHOD_BY_ARCHITECTURE = {"dflash": "draft-dflash", "eagle3": "draft-eagle3"}
_MOST_LOOKED_AT = 32  # files in a folder, the smallest first


def with_shape(snapshot: Snapshot, context: PlanContext, task: Task) -> PlanContext:
    """The context with the shape of every file that its launch would load."""
    model = context.model
    options = context.options
    draft = None
    if options.projector:
        model = replace(model, projector=_file(snapshot, options.projector))
        options = replace(options, vision=True)
    if not options.draft_model and options.speculation and model.path:
        beside = _drafter_beside(snapshot, model.path, options.speculation)
        options = replace(options, draft_model=beside)
    if options.draft_model:
        file = _file(snapshot, options.draft_model)
        facts = _facts(snapshot, Path(file.name))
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
    if options.vision and not options.projector and (borrowed := _borrowed_projector(model)):
        warning = (
            f"Images are read with {borrowed}, from another folder. It has the right shape, "
            "but may have been made for another model."
        )
        context = replace(context, warnings=(*context.warnings, warning))
    shape = snapshot.shape(model, task)
    if draft:  # the same object each time, since the planner keeps its sums by identity
        shape = snapshot.remember((id(shape), id(draft)), lambda: replace(shape, draft=draft))
    return replace(context, model=model, options=options, shape=shape)


def _borrowed_projector(model: Model) -> Path | None:
    file = model.projector
    if not (file and file.path and model.path) or file.repo:
        return None
    return None if model.path.is_relative_to(file.path.parent) else file.path


def _drafter_beside(snapshot: Snapshot, model: Path, methods: tuple[str, ...]) -> str | None:
    """A file in the model's folder that is for one of these methods, and as wide as the model."""
    wanted = [name for name, method in _METHOD_BY_ARCHITECTURE.items() if method in methods]

    def look() -> str | None:
        width = _facts(snapshot, model).width
        files = (path for path in model.parent.glob("*.[gG][gG][uU][fF]") if path.is_file())
        for path in sorted(files, key=lambda path: path.stat().st_size)[:_MOST_LOOKED_AT]:
            facts = _facts(snapshot, path)
            if facts.architecture in wanted and facts.width == width:
                return str(path)
        return None

    return snapshot.remember(("drafter", model, methods), look) if wanted else None


def _facts(snapshot: Snapshot, path: Path) -> Facts:
    return snapshot.remember(("facts", path), lambda: read_facts(path))


def _file(snapshot: Snapshot, name: str) -> ModelFile:
    def look() -> ModelFile:
        path = full_path(name)
        if not path.is_file():
            raise FitroomError("missing_file", f"There is no file {path}.", Fix.DROP_FLAGS)
        return ModelFile(str(path), path.stat().st_size, path=path)

    return snapshot.remember(("file", name), look)


_USUAL_CONTEXT = 8192
_LAST_TOKEN, _RANK = 3, 4  # pooling types


def is_reranker(shape: Shape) -> bool:
    has_classifier = any(t.name in ("cls.weight", "cls.output.weight") for t in shape.tensors)
    return shape.pooling_type == _RANK or has_classifier


def for_embedding(context: PlanContext) -> PlanContext:
    """The engine must read an input in one step, unless its last token stands for it."""
    shape = context.known_shape
    options = context.options
    if shape.purpose != "embedding":
        return context
    tokens = min(options.context or _USUAL_CONTEXT, shape.context_length)
    options = replace(options, context=tokens, mtp=0, cache_ram_mib=0)
    if shape.pooling_type != _LAST_TOKEN and not options.ubatch:
        options = replace(options, ubatch=tokens, batch=tokens)
    return replace(context, options=options)
