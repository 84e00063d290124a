"""The one door to the engines that are not llama.cpp. Each function gives None for llama.cpp."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, cast

from fitroom.domain.engine import Kind
from fitroom.domain.errors import FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model
from fitroom.domain.plan import Plan, Verdict
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.domain.wishes import Wishes
from fitroom.engines.interface import ServeOptions, StartedEngine
from fitroom.engines.llama_cpp.builds import known_builds, named_build
from fitroom.engines.names import RemoteSettings, engine_kind, is_build_name
from fitroom.engines.support import granted
from fitroom.engines.vllm.program import find_vllm
from fitroom.storage.workspace import Workspace
from fitroom.workflows.fitting.scan import scan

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
        self, workspace: Workspace, model: Model, wishes: Wishes, machine: Machine, task: Task
    ) -> Launch: ...

    def start(
        self, workspace: Workspace, launch: Launch, options: ServeOptions, task: Task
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
    from fitroom.engines.ollama.daemon import find_ollama, ollama_url, running_version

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


def find_other(workspace: Workspace, ref: str, wishes: Wishes, task: Task) -> Model | None:
    backend = _chosen(workspace, wishes.engine)
    return backend.find(workspace, ref, wishes.engine or "", task) if backend else None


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
    wishes: Wishes,
    task: Task,
    machine: Machine | None = None,
    profile: str | None = None,
) -> OtherPlan | None:
    if (model := find_other(workspace, ref, wishes, task)) is None:
        return None
    machine = machine or scan(workspace, task)
    launch = _planned(workspace, model, wishes, machine, profile, task)
    argv = list(launch.engine.server) if launch.engine.kind is Kind.VLLM else []
    return OtherPlan(launch.model, launch.plan, argv)


def prepare_other(
    workspace: Workspace,
    ref: str,
    wishes: Wishes,
    task: Task,
    fetch: Fetch,
    profile: str | None = None,
    discount: Callable[[Machine], Machine] = lambda machine: machine,
) -> Launch | None:
    if (backend := _chosen(workspace, wishes.engine)) is None:
        return None
    engine = wishes.engine or ""
    model = backend.fetch(
        workspace, backend.find(workspace, ref, engine, task), engine, task, fetch
    )
    launch = _planned(workspace, model, wishes, discount(scan(workspace, task)), profile, task)
    pinned = launch.wishes.context or launch.wishes.gpu_layers is not None
    if launch.plan.verdict is Verdict.NO and not (pinned and launch.plan.ram_used_mib):
        why = " ".join(launch.plan.warnings[:1])
        raise FitroomError("does_not_fit", f"{model.name} cannot run here on {engine}. {why}")
    for warning in launch.plan.warnings:
        task.tell(warning)
    return launch


def start_other(
    workspace: Workspace, launch: Launch, options: ServeOptions, task: Task
) -> StartedEngine | None:
    backend = _backend(launch.engine.kind)
    return backend.start(workspace, launch, options, task) if backend else None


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
    wishes: Wishes,
    machine: Machine,
    profile: str | None,
    task: Task,
) -> Launch:
    from fitroom.workflows.fitting.plan import with_defaults
    from fitroom.workflows.tuning.profiles import resolve_wishes

    kind = engine_kind(workspace, wishes.engine)
    if profile:  # a default profile was made for llama.cpp, and raw flags here are not its
        saved = resolve_wishes(
            workspace, model, machine, replace(wishes, raw_flags=()), profile, task
        )
        wishes = replace(saved, raw_flags=saved.raw_flags + wishes.raw_flags)
    wishes, dropped = granted(kind, with_defaults(workspace, wishes))
    backend = _backend(kind)
    assert backend is not None
    launch = backend.plan(workspace, model, wishes, machine, task)
    plan = replace(launch.plan, warnings=launch.plan.warnings + dropped)
    return replace(launch, plan=plan, machine=machine)
