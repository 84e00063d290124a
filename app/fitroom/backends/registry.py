"""The one door to the engines that are not llama.cpp. Each function gives None for llama.cpp."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, cast

from fitroom.backends.llama_cpp.builds import known_builds, named_build
from fitroom.backends.names import RemoteSettings, engine_kind, is_build_name
from fitroom.backends.vllm.program import find_vllm
from fitroom.domain.engine import Kind
from fitroom.domain.errors import FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan, Verdict
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.engines.interface import ServeOptions, StartedEngine
from fitroom.engines.support import granted
from fitroom.hardware.machine import scan
from fitroom.storage.workspace import Workspace

Fetch = Callable[[Workspace, Model, Task, bool], Model]
_MODULES = {Kind.OLLAMA: "ollama", Kind.VLLM: "vllm", Kind.REMOTE: "remote"}


class Backend(Protocol):
    """What each module in workflows/other_engines/ offers."""

    def model_names(self, workspace: Workspace, engine: str, task: Task) -> tuple[str, ...]: ...

    def find(self, workspace: Workspace, ref: str, engine: str, task: Task) -> Model:
        """Downloads nothing."""

    def fetch(
        self, workspace: Workspace, model: Model, engine: str, task: Task, pull: Fetch
    ) -> Model:
        """Make it ready for this engine to load."""

    def plan(
        self,
        workspace: Workspace,
        model: Model,
        options: LaunchOptions,
        machine: Machine,
        task: Task,
    ) -> Launch: ...

    def start(
        self, workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task
    ) -> StartedEngine: ...


@dataclass(frozen=True)
class OtherPlan:
    model: Model
    plan: Plan
    argv: list[str]


@dataclass(frozen=True)
class OtherEngine:
    name: str
    kind: Kind
    where: str  # its address or its program


def other_engines(workspace: Workspace, task: Task) -> tuple[OtherEngine, ...]:
    from fitroom.backends.ollama.daemon import find_ollama, ollama_url, running_version

    places = {
        Kind.OLLAMA: ollama_url() if running_version(task.cancel) else find_ollama(),
        Kind.VLLM: find_vllm(),
    }
    remotes = workspace.settings.read(RemoteSettings).addresses
    return (
        *(OtherEngine(kind.value, kind, str(place)) for kind, place in places.items() if place),
        *(OtherEngine(name, Kind.REMOTE, url) for name, url in remotes.items()),
    )


def engine_choices(workspace: Workspace, task: Task) -> tuple[str, ...]:
    """Every name that `--engine` takes here, the default first."""
    builds = [build.name for build in known_builds(workspace)] or [Kind.LLAMA_CPP.value]
    return (*builds, *(engine.name for engine in other_engines(workspace, task)))


def other_models(workspace: Workspace, engine: str, task: Task) -> tuple[str, ...] | None:
    backend = _backend(engine_kind(workspace, engine))
    return backend.model_names(workspace, engine, task) if backend else None


def find_other(workspace: Workspace, ref: str, options: LaunchOptions, task: Task) -> Model | None:
    backend = _chosen(workspace, options.engine)
    return backend.find(workspace, ref, options.engine or "", task) if backend else None


def pull_other(
    workspace: Workspace, ref: str, engine: str, task: Task, fetch: Fetch
) -> Model | None:
    if engine_kind(workspace, engine) in (Kind.VLLM, Kind.REMOTE):
        message = f"{engine} fetches its own models, so there is nothing for Fitroom to pull."
        raise FitroomError("unsupported_engine", message)
    if (backend := _chosen(workspace, engine)) is None:
        return None
    return backend.fetch(workspace, backend.find(workspace, ref, engine, task), engine, task, fetch)


def plan_other(
    workspace: Workspace,
    ref: str,
    options: LaunchOptions,
    task: Task,
    machine: Machine | None = None,
    profile: str | None = None,
) -> OtherPlan | None:
    if (model := find_other(workspace, ref, options, task)) is None:
        return None
    machine = machine or scan(workspace, task)
    launch = _planned(workspace, model, options, machine, profile, task)
    argv = list(launch.engine.server) if launch.engine.kind is Kind.VLLM else []
    return OtherPlan(launch.model, launch.plan, argv)


def prepare_other(
    workspace: Workspace,
    ref: str,
    options: LaunchOptions,
    task: Task,
    fetch: Fetch,
    profile: str | None = None,
    discount: Callable[[Machine], Machine] = lambda machine: machine,
) -> Launch | None:
    if (backend := _chosen(workspace, options.engine)) is None:
        return None
    engine = options.engine or ""
    model = backend.fetch(
        workspace, backend.find(workspace, ref, engine, task), engine, task, fetch
    )
    launch = _planned(workspace, model, options, discount(scan(workspace, task)), profile, task)
    pinned = launch.options.context or launch.options.gpu_layers is not None
    if launch.plan.verdict is Verdict.NO and not (pinned and launch.plan.ram_used_mib):
        why = " ".join(launch.plan.warnings[:1])
        raise FitroomError("does_not_fit", f"{model.name} cannot run here on {engine}. {why}")
    for warning in launch.plan.warnings:
        task.tell(warning)
    return launch


def start_other(
    workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task
) -> StartedEngine | None:
    backend = _backend(launch.engine.kind)
    return backend.start(workspace, launch, serving, task) if backend else None


def _chosen(workspace: Workspace, engine: str | None) -> Backend | None:
    """A mistyped engine is refused here, or its model's name would get the blame."""
    backend = _backend(engine_kind(workspace, engine))
    if backend is None and is_build_name(engine):
        named_build(workspace, engine or "")
    return backend


def _backend(kind: Kind) -> Backend | None:
    if kind not in _MODULES:
        return None
    return cast(
        Backend, importlib.import_module(f"fitroom.workflows.other_engines.{_MODULES[kind]}")
    )


def _planned(
    workspace: Workspace,
    model: Model,
    options: LaunchOptions,
    machine: Machine,
    profile: str | None,
    task: Task,
) -> Launch:
    from fitroom.backends.llama_cpp.backend import with_defaults
    from fitroom.launch.profiles import resolve_options

    kind = engine_kind(workspace, options.engine)
    if profile:  # a default profile was made for llama.cpp, and raw flags here are not its
        saved = resolve_options(
            workspace, model, machine, replace(options, raw_flags=()), profile, task
        )
        options = replace(saved, raw_flags=saved.raw_flags + options.raw_flags)
    options, dropped = granted(kind, with_defaults(workspace, options))
    backend = _backend(kind)
    assert backend is not None
    launch = backend.plan(workspace, model, options, machine, task)
    plan = replace(launch.plan, warnings=launch.plan.warnings + dropped)
    return replace(launch, plan=plan, machine=machine)
