"""Ollama: its own models, and ours copied into it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from fitroom.core.engine import Capabilities, Engine, Traits
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.model import Model, ModelFile
from fitroom.core.options import LaunchOptions
from fitroom.core.plan import Plan
from fitroom.core.server import Launch, PlanContext
from fitroom.core.shape import Shape, Tensor
from fitroom.core.task import Task
from fitroom.engines.base import COMMON_OPTIONS, Backend, Download, KnownEngine
from fitroom.engines.interface import ServeOptions
from fitroom.engines.names import given_program, is_called
from fitroom.engines.ollama.api import Description, OllamaModel
from fitroom.engines.ollama.daemon import Daemon, find_ollama, ollama_url, running_version
from fitroom.engines.ollama.importing import import_model, imported_name
from fitroom.engines.ollama.plan import OllamaFacts, plan_ollama
from fitroom.engines.ollama.server import OllamaServer
from fitroom.engines.ollama.store import open_daemon, overview
from fitroom.engines.snapshot import Snapshot
from fitroom.models.find import find_model
from fitroom.models.gguf.header import Header
from fitroom.models.gguf.shape import shape_of
from fitroom.models.gguf.types import BY_NAME
from fitroom.storage.workspace import Workspace

_OF_OLLAMA = "ollama"  # stands for the repository of a model in its store
# Versions with MTP run llama-server, which can keep experts in RAM. Older ones move whole layers.
_RECENT = Capabilities(
    expert_cache=False, rpc=False, flags=frozenset({"--load-mode", "--n-cpu-moe"})
)
_OLD = replace(_RECENT, mtp=False, flags=frozenset({"--load-mode"}))


class Ollama(Backend):
    name = "ollama"
    title = "Ollama"
    traits = Traits(has_own_address=True)
    options = COMMON_OPTIONS | {"mtp", "gpu_layers", "ubatch", "threads"}

    def claims(self, workspace: Workspace, engine: str) -> bool:
        return is_called(engine, self.name)

    def known_engines(self, workspace: Workspace, task: Task) -> tuple[KnownEngine, ...]:
        place = ollama_url() if running_version(task.cancel) else find_ollama()
        return (KnownEngine(self.name, self.name, str(place)),) if place else ()

    def model_names(self, workspace: Workspace, engine: str, task: Task) -> tuple[str, ...]:
        return tuple(row.model for row in overview(engine, task).rows)

    def find_engine(self, snapshot: Snapshot, options: LaunchOptions, task: Task) -> Engine:
        program = given_program(options.engine)
        server = (str(program),) if program else ()
        return Engine(
            name=self.name, kind=self.name, traits=self.traits, server=server, capabilities=_RECENT
        )

    def find_model(self, workspace: Workspace, ref: str, engine: Engine, task: Task) -> Model:
        """Look in Ollama's store, then among Fitroom's models, then in Ollama's registry."""
        with _daemon_if_any(engine, task) as daemon:
            stored = daemon.api.find(ref, task.cancel) if daemon else None
        if stored is None and not ref.lower().startswith("hf.co/"):
            try:
                return find_model(workspace, ref, task)
            except FitroomError as error:
                if isinstance(error, Cancelled) or not _may_be_in_registry(ref, error):
                    raise
        return _stored(stored or OllamaModel(ref))

    def fetch(
        self, workspace: Workspace, context: PlanContext, task: Task, download: Download
    ) -> Model:
        model = context.model
        with _daemon(context.engine, task) as daemon:
            if not _is_ollamas(model):
                if len(model.files) > 1:
                    message = (
                        "Ollama cannot import a model in several files. Choose a smaller quant."
                    )
                    raise FitroomError("unsupported_model", message)
                model = download(workspace, model, task, False)
                import_model(workspace, daemon, model, task)
                return model
            if daemon.api.find(model.ref, task.cancel) is None:
                daemon.api.pull(model.ref, task)
            return _stored(daemon.api.find(model.ref, task.cancel) or OllamaModel(model.ref))

    def read_inputs(self, snapshot: Snapshot, context: PlanContext, task: Task) -> PlanContext:
        model = context.model
        own = _is_ollamas(context.model)

        def ask() -> tuple[Engine, Description]:
            connect = _daemon if own else _daemon_if_any
            with connect(context.engine, task) as daemon:
                if daemon is None:
                    return context.engine, Description()
                said = daemon.api.describe(model.ref, task.cancel) if own else Description()
                url = said.remote_host or daemon.api.url  # where the text goes in the end
                capabilities = _RECENT if daemon.drafts else _OLD
                return replace(context.engine, capabilities=capabilities, url=url), said

        engine, description = snapshot.remember((context.engine, own and model.ref), ask)
        shape = _shape(model.ref, description) if own else snapshot.shape(model, task)
        facts = OllamaFacts(sees_images="vision" in description.capabilities)
        return replace(context, engine=engine, shape=shape, facts=facts)

    def plan(self, context: PlanContext) -> Plan:
        return plan_ollama(context)

    def start(
        self, workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task
    ) -> OllamaServer:
        base = launch.model.ref if _is_ollamas(launch.model) else imported_name(launch.model)
        return OllamaServer(launch, base, serving, workspace.locks, task.cancel)


def _daemon(engine: Engine, task: Task) -> Daemon:
    return open_daemon(next(iter(engine.server), None), task)


@contextmanager
def _daemon_if_any(engine: Engine, task: Task) -> Iterator[Daemon | None]:
    """Yield the daemon, or None if Ollama is not installed: our files can be planned without it."""
    try:
        daemon = _daemon(engine, task)
    except FitroomError as error:
        if error.code != "engine_missing":
            raise
        yield None
        return
    with daemon:
        yield daemon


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
    """Build a Shape from Ollama's description, which has the GGUF header's keys and tensors."""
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
