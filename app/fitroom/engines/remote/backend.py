"""A server elsewhere: it takes no memory here, and has its own settings."""

import difflib
from dataclasses import replace
from pathlib import PureWindowsPath

from fitroom.core.engine import Capabilities, Engine, Traits
from fitroom.core.errors import FitroomError
from fitroom.core.model import Model
from fitroom.core.options import WHOLE_CONTEXT, LaunchOptions
from fitroom.core.plan import Plan, Verdict
from fitroom.core.server import Launch, PlanContext
from fitroom.core.task import Task
from fitroom.engines.base import COMMON_OPTIONS, Backend, KnownEngine
from fitroom.engines.interface import ServeOptions
from fitroom.engines.names import is_address
from fitroom.engines.remote.addresses import address_of, connect_to, key_for, saved_addresses
from fitroom.engines.remote.server import RemoteInfo, RemoteModel, RemoteServer, endpoint_at
from fitroom.engines.snapshot import Snapshot
from fitroom.net.http import leaves_computer
from fitroom.storage.workspace import Workspace

_ASSUMED_CONTEXT = 32_768


class Remote(Backend):
    name = "remote"
    title = "A remote server"
    traits = Traits(runs_here=False, has_own_address=True, fetches_models=True, checks_images=True)
    options = COMMON_OPTIONS

    def claims(self, workspace: Workspace, engine: str) -> bool:
        name = engine.strip().casefold()
        return is_address(name) or bool(name and name in saved_addresses(workspace))

    def known_engines(self, workspace: Workspace, task: Task) -> tuple[KnownEngine, ...]:
        saved = saved_addresses(workspace).items()
        return tuple(KnownEngine(name, self.name, url) for name, url in saved)

    def model_names(self, workspace: Workspace, engine: str, task: Task) -> tuple[str, ...]:
        return tuple(model.id for model in _connect(workspace, engine, task).models)

    def find_engine(self, snapshot: Snapshot, options: LaunchOptions, task: Task) -> Engine:
        name = options.engine or ""
        return Engine(
            name=name,
            kind=self.name,
            traits=self.traits,
            capabilities=Capabilities(mtp=False, expert_cache=False, rpc=False),
            url=address_of(snapshot.workspace, name),
        )

    def find_model(self, workspace: Workspace, ref: str, engine: Engine, task: Task) -> Model:
        return Model(ref, ref, "", ())

    def read_inputs(self, snapshot: Snapshot, context: PlanContext, task: Task) -> PlanContext:
        name = context.engine.name
        connection = snapshot.remember(
            ("connection", name), lambda: _connect(snapshot.workspace, name, task)
        )
        served, _ = _choose(connection.models, context.model.ref)
        return replace(
            context,
            model=replace(context.model, name=served.id),
            engine=replace(context.engine, url=connection.address, dialect=connection.dialect),
            facts=connection,
        )

    def plan(self, context: PlanContext) -> Plan:
        connection = context.facts
        asked = context.options.context
        assert isinstance(connection, RemoteInfo)
        if asked == WHOLE_CONTEXT:
            asked = None
        served, remark = _choose(connection.models, context.model.ref)
        warnings = list(filter(None, (leaves_computer(connection.address), remark)))
        tokens = min(filter(None, (served.context, asked)), default=_ASSUMED_CONTEXT)
        if asked and asked > tokens:
            warnings.append(
                f"The server's context is {tokens:,} tokens, and cannot be set from here."
            )
        reasons = [f"{connection.address} runs {served.id}, so it takes no memory here."]
        is_assumed = not (served.context or asked)
        if is_assumed:
            reasons.append(
                "The server does not say how long its context is, so it decides what fits (--ctx)."
            )
        vision = context.options.vision if connection.vision is None else connection.vision
        return Plan(
            verdict=Verdict.REMOTE,
            options=LaunchOptions(context=tokens, vision=vision),
            context_is_assumed=is_assumed,
            reasons=tuple(reasons),
            warnings=tuple(warnings),
        )

    def start(
        self, workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task
    ) -> RemoteServer:
        engine = launch.engine
        key = key_for(workspace, address_of(workspace, engine.name))
        endpoint = endpoint_at(engine.url or "", key, launch.model.name, engine.dialect)
        return RemoteServer(endpoint, serving.log)


def _connect(workspace: Workspace, engine: str, task: Task) -> RemoteInfo:
    address = address_of(workspace, engine)
    return connect_to(address, key_for(workspace, address), task)


def _choose(models: tuple[RemoteModel, ...], ref: str) -> tuple[RemoteModel, str]:
    """Return the server's model for `ref`, and a warning or "".

    A server with one model may answer to any name, so there the name must be that model's. One
    with several chooses by the name, and is given an unlisted one too, as providers have aliases.
    """
    by_name = {model.id.casefold(): model for model in models}
    found = by_name.get(ref.casefold()) or by_name.get(f"{ref.casefold()}:latest")
    if found:
        return found, ""
    if len(models) == 1:
        only = models[0]
        if ref.casefold() in _short_names(only.id):
            return only, ""
        message = f"The server has no model “{ref[:200]}”. Its one model is “{only.id}”."
        raise FitroomError("model_not_found", message)
    if not models:
        return RemoteModel(ref), ""
    close = difflib.get_close_matches(ref[:200], [model.id for model in models], 3, 0.3)
    hint = f" It has {', '.join(close)}." if close else ""
    return RemoteModel(ref), f"The server does not list “{ref}”.{hint}"


def _short_names(listed: str) -> tuple[str, str]:
    """A server may list a model with its folder or its owner, and with its file's ending."""
    name = PureWindowsPath(listed).name.casefold()
    return name, name.removesuffix(".gguf")
