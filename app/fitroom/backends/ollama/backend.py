"""Ollama: its own models, and ours copied into it, run with our plan's context and layers."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from fitroom.backends.names import given_program
from fitroom.backends.ollama.api import Description, OllamaModel
from fitroom.backends.ollama.daemon import Daemon
from fitroom.backends.ollama.importing import import_model, imported_name
from fitroom.backends.ollama.server import RUN_NAME, OllamaServer
from fitroom.backends.registry import Fetch
from fitroom.backends.remote.server import leaves_computer
from fitroom.domain import units
from fitroom.domain.engine import Capabilities, Engine, Kind
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model, ModelFile
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan, Verdict
from fitroom.domain.server import Launch
from fitroom.domain.shape import Shape, Tensor
from fitroom.domain.task import Task
from fitroom.engines.interface import ServeOptions
from fitroom.library.find import find_model
from fitroom.library.shapes import read_shape
from fitroom.models.gguf.header import Header
from fitroom.models.gguf.shape import shape_of
from fitroom.models.gguf.types import BY_NAME
from fitroom.planning import planner
from fitroom.storage.workspace import Workspace

_CONTEXT = 32_768
_FLAGS = frozenset({"--load-mode"})  # without --n-cpu-moe, the planner places whole layers
_OF_OLLAMA = "ollama"  # stands for the repository of a model in its store


@dataclass(frozen=True)
class Row:
    """The field names are the keys of `fitroom engine models ollama --json`."""

    model: str
    quant: str
    bytes: int
    loaded: bool
    vram_mib: int

    @property
    def state(self) -> str:
        where = f"{units.memory(self.vram_mib)} of VRAM" if self.vram_mib else "in RAM"
        return f"Loaded, {where}" if self.loaded else ""


@dataclass(frozen=True)
class Overview:
    version: str
    url: str | None  # None where it is not running, and is started when needed
    rows: tuple[Row, ...]


def overview(engine: str, task: Task) -> Overview:
    with _daemon(engine, task) as daemon:
        vram = {m.name: m.size_vram // units.MIB for m in daemon.api.loaded(task.cancel)}
        rows = tuple(
            Row(m.name, m.details.quantization_level, m.size, m.name in vram, vram.get(m.name, 0))
            for m in daemon.api.models(task.cancel)
            if m.name in vram or not RUN_NAME.fullmatch(m.name)
        )
        return Overview(daemon.version, None if daemon.process else daemon.api.url, rows)


def pull_named(name: str, engine: str, task: Task) -> None:
    with _daemon(engine, task) as daemon:
        daemon.api.pull(name.strip(), task)


def unload(name: str | None, engine: str, task: Task) -> tuple[str, ...]:
    """Free the memory of one model, or of all. Return their names."""
    with _daemon(engine, task) as daemon:
        loaded = [model.name for model in daemon.api.loaded(task.cancel)]
        wanted = (name.casefold(), f"{name.casefold()}:latest") if name else None
        names = tuple(n for n in loaded if wanted is None or n.casefold() in wanted)
        for chosen in names:
            daemon.api.load(chosen, task.cancel, keep_seconds=0)
    return names


def model_names(workspace: Workspace, engine: str, task: Task) -> tuple[str, ...]:
    return tuple(row.model for row in overview(engine, task).rows)


def find(workspace: Workspace, ref: str, engine: str, task: Task) -> Model:
    """What Ollama has comes first, then what Fitroom would run, then Ollama's registry."""
    stored = None
    with suppress(_NoOllama), _daemon(engine, task, optional=True) as daemon:
        stored = daemon.api.find(ref, task.cancel)
    if stored is None and not ref.lower().startswith("hf.co/"):
        try:
            return find_model(workspace, ref, task)
        except FitroomError as error:
            if isinstance(error, Cancelled) or not _may_be_in_registry(ref, error):
                raise
    return _stored(stored or OllamaModel(ref))


def fetch(workspace: Workspace, model: Model, engine: str, task: Task, pull: Fetch) -> Model:
    with _daemon(engine, task) as daemon:
        if not _is_ollamas(model):
            if len(model.files) > 1:
                message = "Ollama cannot import a model in several files. Choose a smaller quant."
                raise FitroomError("unsupported_model", message)
            model = pull(workspace, model, task, False)
            import_model(workspace, daemon, model, task)
            return model
        if daemon.api.find(model.ref, task.cancel) is None:
            daemon.api.pull(model.ref, task)
        return _stored(daemon.api.find(model.ref, task.cancel) or OllamaModel(model.ref))


def plan(
    workspace: Workspace, model: Model, options: LaunchOptions, machine: Machine, task: Task
) -> Launch:
    drafts, url, description = True, None, Description()
    own = _is_ollamas(model)
    with suppress(_NoOllama), _daemon(options.engine, task, optional=not own) as daemon:
        drafts, url = daemon.drafts, daemon.api.url
        description = daemon.api.describe(model.ref, task.cancel) if own else description
    shape = _shape(model.ref, description) if own else read_shape(workspace, model, task)
    capabilities = Capabilities(None, drafts, expert_cache=False, rpc=False, flags=_FLAGS)
    url = description.remote_host or url  # where the text goes in the end
    elsewhere = leaves_computer(url) if url else None
    if shape is None or elsewhere:
        planned = _left_to_ollama(options, shape, elsewhere)
    else:
        # Its KV cache type belongs to the daemon.
        whole = replace(options, kv="f16", ubatch=options.ubatch or 512, vision=False)
        planned = planner.plan(machine, shape, whole, capabilities)
        planned = replace(planned, reasons=_reasons(planned, shape))
    sees = "vision" in description.capabilities
    warnings = planned.warnings
    if options.vision and not sees:
        warnings += ("Images are off: Ollama has no projector for this model.",)
    planned = replace(planned, vision=sees, warnings=warnings)
    program = given_program(options.engine)
    command = (str(program),) if program else ()
    engine = Engine(Kind.OLLAMA.value, command, capabilities, kind=Kind.OLLAMA, url=url)
    return Launch(model, options, engine, planned)


def start(workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task) -> OllamaServer:
    base = launch.model.ref if _is_ollamas(launch.model) else imported_name(launch.model)
    return OllamaServer(launch, base, serving, workspace.locks, task.cancel)


class _NoOllama(Exception):
    pass


def _daemon(engine: str | None, task: Task, optional: bool = False) -> Daemon:
    program = given_program(engine)
    try:
        return Daemon(program, task.cancel)
    except FitroomError as error:
        if optional and error.code == "engine_missing":
            raise _NoOllama from error
        raise


def _stored(stored: OllamaModel) -> Model:
    file = ModelFile(stored.name, stored.size, repo=_OF_OLLAMA)
    return Model(stored.name, stored.name, stored.details.quantization_level, (file,))


def _is_ollamas(model: Model) -> bool:
    return model.files[0].repo == _OF_OLLAMA


def _may_be_in_registry(ref: str, error: FitroomError) -> bool:
    named = re.fullmatch(r"\w[\w.:-]*(/\w[\w.:-]*){0,2}", ref) and not os.path.lexists(ref)
    unknown = error.code in ("unknown_model", "unknown_repository", "missing_file")
    return bool(named) and unknown and not ref.lower().endswith(".gguf")


def _shape(name: str, description: Description) -> Shape | None:
    """Ollama describes a model with its GGUF header's own keys and tensors."""
    fields = (description.model_info or {}).items()
    metadata = {k: tuple(v) if isinstance(v, list) else v for k, v in fields if v is not None}
    try:
        tensors = tuple(
            Tensor(t.name, t.shape, t.type, BY_NAME[t.type].size_bytes(t.shape))
            for t in description.tensors
        )
        return shape_of([Header(name, metadata, tensors, (), 0, 0)])
    except (KeyError, FitroomError):
        return None


def _left_to_ollama(options: LaunchOptions, shape: Shape | None, elsewhere: str | None) -> Plan:
    context = options.context or min(_CONTEXT, shape.context_length if shape else _CONTEXT)
    layers, threads = options.gpu_layers or 0, options.threads or 0
    planned = Plan(Verdict.REMOTE, context, 1, "f16", 0, threads, 0, layers, 0, False, (), 0)
    reasons = ("Fitroom cannot see the memory that this will take, so Ollama places the layers.",)
    return replace(planned, reasons=reasons, warnings=(elsewhere,) if elsewhere else ())


def _reasons(planned: Plan, shape: Shape) -> tuple[str, ...]:
    layers = min(planned.gpu_layers, len(shape.layers))
    where = f"{layers} of {len(shape.layers)} layers on the GPU" if planned.devices else "no GPU"
    reasons = [f"Ollama is given {units.tokens(planned.context)} tokens of context and {where}."]
    if shape.expert_count and planned.verdict is Verdict.SPLIT:
        reasons.append(
            "Ollama moves whole layers. llama.cpp can keep only the experts in RAM, which is "
            "usually faster; Compare, on the Tune page, measures both."
        )
    return (*reasons, "The figures are those of llama.cpp with the same settings.")
