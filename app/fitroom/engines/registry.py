"""Every back end."""

from fitroom.core.engine import Engine
from fitroom.core.task import Task
from fitroom.engines.base import Backend, KnownEngine
from fitroom.engines.command.backend import Command
from fitroom.engines.llama_cpp.backend import LlamaCpp
from fitroom.engines.ollama.backend import Ollama
from fitroom.engines.remote.backend import Remote
from fitroom.engines.vllm.backend import Vllm
from fitroom.storage.workspace import Workspace

# The first to claim an engine gets it. llama.cpp claims any, and so comes last.
BACKENDS: tuple[Backend, ...] = (Ollama(), Vllm(), Remote(), Command(), LlamaCpp())


def backend_for(workspace: Workspace, engine: str | None) -> Backend:
    """Return the back end that handles this value of `--engine`."""
    return next(backend for backend in BACKENDS if backend.claims(workspace, engine or ""))


def backend_of(engine: Engine) -> Backend:
    return next(backend for backend in BACKENDS if backend.name == engine.kind)


def known_engines(workspace: Workspace, task: Task) -> tuple[KnownEngine, ...]:
    """Return every engine that `--engine` can name here, the default first."""
    default = backend_for(workspace, None)
    in_order = sorted(BACKENDS, key=lambda backend: backend is not default)
    return tuple(known for backend in in_order for known in backend.known_engines(workspace, task))
