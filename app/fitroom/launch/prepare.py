"""From a model's name to a server that answers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fitroom.backends.llama_cpp.backend import plan_model
from fitroom.backends.llama_cpp.raw_flags import absorb_flags
from fitroom.backends.llama_cpp.selection import current_engine, ensure_engine
from fitroom.backends.llama_cpp.server_command import without_our_flags
from fitroom.backends.llama_cpp.starting import start_engine
from fitroom.backends.registry import Fetch, prepare_other
from fitroom.domain.engine import Engine
from fitroom.domain.errors import FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan, Verdict
from fitroom.domain.server import Launch, ServerState
from fitroom.domain.task import Progress, Task
from fitroom.engines.interface import ServeOptions, StartedEngine
from fitroom.engines.ports import free_port
from fitroom.hardware.machine import scan
from fitroom.launch.profiles import resolve_options
from fitroom.launch.recovery import ROOM_WISHES, SPEED_WISHES
from fitroom.launch.request import Request, remember_run
from fitroom.launch.server import Overrides
from fitroom.launch.server_settings import new_key
from fitroom.library.find import find_model
from fitroom.library.pull import pull
from fitroom.library.shapes import read_shape
from fitroom.storage.workspace import Workspace
from fitroom.workflows.runtime import Runtime

_ELSEWHERE = (
    "Choose a smaller quant or model, or run it on another computer or a hosted server "
    "(the Engines page, or --engine URL)."
)
_MEMORY_WISHES = (*SPEED_WISHES, *ROOM_WISHES)


def prepare_launch(
    workspace: Workspace,
    ref: str,
    options: LaunchOptions,
    task: Task,
    profile: str | None = None,
    fetch: Fetch = pull,
    discount: Callable[[Machine], Machine] = lambda machine: machine,
) -> Launch:
    """Install and download what is missing, and plan for the memory that is free after that."""

    def machine_for(engine: Engine | None) -> Machine:
        return discount(scan(workspace, task, engine))

    if other := prepare_other(workspace, ref, options, task, fetch, profile, discount):
        return other
    model = find_model(workspace, ref, task)
    has_head = bool(read_shape(workspace, model, task).mtp_layers)
    given = absorb_flags(options)
    machine = machine_for(current_engine(workspace, options, task))
    options = resolve_options(workspace, model, machine, options, profile, task)
    if other := prepare_other(workspace, ref, options, task, fetch, None, discount):
        return other  # the profile named it
    chosen = frozenset(name for name in _MEMORY_WISHES if getattr(options, name) is not None)
    tuned = frozenset(name for name in chosen if profile is None and getattr(given, name) is None)
    engine = ensure_engine(workspace, options, task, needs_mtp=has_head and options.mtp != 0)

    def planned(model: Model, machine: Machine, confirm: bool) -> Plan:
        plan = plan_model(workspace, model, options, task, engine, machine, confirm)
        if plan.verdict is Verdict.NO and chosen == tuned:
            raise _does_not_fit(model, plan)
        return plan

    if model.path is None:
        planned(model, machine_for(engine), confirm=False)  # before gigabytes are fetched in vain
    model = fetch(workspace, model, task, options.vision)
    task.report(Progress("Planning"))
    machine = machine_for(engine)
    plan = planned(model, machine, confirm=True)
    plain = None
    if plan.mtp_draft:
        plain = plan_model(workspace, model, replace(options, mtp=0), task, engine, machine)
    for warning in plan.warnings:
        task.tell(warning)
    return Launch(model, options, engine, plan, machine, tuned, plain)


def _does_not_fit(model: Model, plan: Plan) -> FitroomError:
    why = " ".join(plan.warnings or plan.reasons[:1])
    message = f"{model.name} ({model.quant}) does not fit this computer. {why}".strip()
    return FitroomError("does_not_fit", f"{message} {_ELSEWHERE}")


def run_model(
    runtime: Runtime,
    ref: str,
    options: LaunchOptions,
    task: Task,
    profile: str | None = None,
    overrides: Overrides | None = None,
    fetch: Fetch | None = None,
) -> ServerState:
    """The server that runs now goes on answering until its replacement is ready to load."""

    def queued(_: Workspace, model: Model, task: Task, vision: bool) -> Model:
        return runtime.downloads.fetch(model, task, vision)

    server = runtime.server
    server.request = request = Request(ref, options, profile)
    with server.expecting():
        launch = prepare_launch(
            runtime.workspace, ref, options, task, profile, fetch or queued, server.discount
        )
        state = server.start(launch, task, overrides, request)
    kept = replace(options, raw_flags=without_our_flags(options.raw_flags)[0])  # no key in a file
    remember_run(runtime.workspace, Request(launch.model.ref, kept, profile))
    return state


def run_request(runtime: Runtime, request: Request, task: Task) -> ServerState:
    return run_model(runtime, request.ref, request.options, task, request.profile)


def with_options(request: Request, **changes: Any) -> Request:
    """The request with these wishes, whatever its profile or its raw flags say of them."""
    options = absorb_flags(request.options)
    reset = tuple(dict.fromkeys((*options.reset, *changes)))
    return replace(request, options=replace(options, reset=reset, **changes))


@contextmanager
def temporary_server(
    workspace: Workspace, launch: Launch, task: Task, extra_flags: Sequence[str] = ()
) -> Iterator[StartedEngine]:
    """A private server, which is not restarted. If it dies under the block, that is the error."""
    serving = ServeOptions(free_port(), new_key(), extra_flags=tuple(extra_flags))
    engine = start_engine(workspace, launch, serving, task)
    try:
        for notice in engine.notices:
            task.tell(notice)
        engine.wait_until_ready(task)
        try:
            yield engine
        except Exception as error:
            task.cancel.sleep(0.1)  # its connections close a moment before it can be seen to exit
            if failure := engine.failure(task):
                raise failure from error
            raise
    finally:
        engine.stop()
