"""Servers elsewhere: remembering them and their keys, and chatting with their models."""

import difflib
import os
import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from fitroom.backends.names import RemoteSettings, is_address
from fitroom.backends.registry import Fetch
from fitroom.backends.remote import server as remote
from fitroom.domain.engine import Capabilities, Engine, Kind
from fitroom.domain.errors import FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan, Verdict
from fitroom.domain.server import Launch
from fitroom.domain.task import Progress, Task
from fitroom.engines.interface import ServeOptions
from fitroom.storage.locks import locked
from fitroom.storage.workspace import Workspace
from fitroom.workflows.engines.builds import free_name, new_name

_ASSUMED_CONTEXT = 32_768


@dataclass(frozen=True)
class Remote:
    name: str
    url: str

    @property
    def leaves(self) -> bool:
        return remote.leaves_computer(self.url) is not None

    @property
    def privacy(self) -> str:
        return remote.leaves_computer(self.url) or "It runs on this computer."


def remotes(workspace: Workspace) -> tuple[Remote, ...]:
    addresses = workspace.settings.read(RemoteSettings).addresses
    return tuple(Remote(name, url) for name, url in addresses.items())


def add_remote(
    workspace: Workspace, url: str, key: str, task: Task, name: str | None = None
) -> Remote:
    """Remember it if it answers. Adding an address again replaces its key."""
    address = remote.api_address(url)
    known = next((other.name for other in remotes(workspace) if other.url == address), None)
    if name and name.strip().casefold() != known:
        name = new_name(workspace, name)
    else:
        name = known or free_name(workspace, urlsplit(address).netloc)
    key = _checked(key) or _key(workspace, address)
    if not _connect(address, key, task).models:
        task.tell("It lists no models, so the address and the key are tested only by a chat.")
    workspace.secrets.set(_secret(address), key or None)
    _change(workspace, without=known, added={name: address})
    return Remote(name, address)


def remove_remote(workspace: Workspace, name: str) -> None:
    address = _address(workspace, name)
    workspace.secrets.set(_secret(address), None)
    _change(workspace, next((r.name for r in remotes(workspace) if r.url == address), None), {})


def model_names(workspace: Workspace, engine: str, task: Task) -> tuple[str, ...]:
    address = _address(workspace, engine)
    return tuple(model.id for model in _connect(address, _key(workspace, address), task).models)


def find(workspace: Workspace, ref: str, engine: str, task: Task) -> Model:
    return Model(ref, ref, "", ())


def fetch(workspace: Workspace, model: Model, engine: str, task: Task, pull: Fetch) -> Model:
    return model


def plan(
    workspace: Workspace, model: Model, options: LaunchOptions, machine: Machine, task: Task
) -> Launch:
    address = _address(workspace, options.engine or "")
    warnings = list(filter(None, [remote.leaves_computer(address)]))
    connection = _connect(address, _key(workspace, address), task)
    served, remark = _choose(connection.models, model.ref)
    warnings += filter(None, [remark])
    context = min(filter(None, (served.context, options.context)), default=_ASSUMED_CONTEXT)
    if options.context and options.context > context:
        warnings.append(f"The server's context is {context:,} tokens, and cannot be set from here.")
    reasons = [f"{connection.address} runs {served.id}, so it takes no memory here."]
    if not (served.context or options.context):
        reasons.append("The server does not say how long its context is; 32K is assumed (--ctx).")
    vision = options.vision if connection.vision is None else connection.vision
    planned = Plan(Verdict.REMOTE, context, 1, "", 0, 0, 0, 0, 0, vision, (), 0)
    engine = Engine(
        options.engine or address,
        (),
        Capabilities(mtp=False, expert_cache=False, rpc=False, gpus=()),
        kind=Kind.REMOTE,
        url=connection.address,
        dialect=connection.dialect,
    )
    planned = replace(planned, reasons=tuple(reasons), warnings=tuple(warnings))
    return Launch(replace(model, name=served.id), options, engine, planned)


def start(
    workspace: Workspace, launch: Launch, serving: ServeOptions, task: Task
) -> remote.RemoteServer:
    engine = launch.engine
    key = _key(workspace, _address(workspace, engine.name))
    endpoint = remote.endpoint_at(engine.url or "", key, launch.model.name, engine.dialect)
    return remote.RemoteServer(endpoint, serving.log)


def _choose(models: tuple[remote.RemoteModel, ...], ref: str) -> tuple[remote.RemoteModel, str]:
    """A name that is not listed is passed on all the same: providers have unlisted aliases."""
    by_name = {model.id.casefold(): model for model in models}
    if found := by_name.get(ref.casefold()) or by_name.get(f"{ref.casefold()}:latest"):
        return found, ""
    if len(models) == 1:
        return models[0], f"The server has one model, “{models[0].id}”, so that one answers."
    close = difflib.get_close_matches(ref[:200], [model.id for model in models], 3, 0.3)
    hint = f" It has {', '.join(close)}." if close else ""
    return remote.RemoteModel(ref), f"The server does not list “{ref}”.{hint}" if models else ""


def _connect(address: str, key: str, task: Task) -> remote.Connection:
    task.report(Progress(f"Connecting to {urlsplit(address).netloc}"))
    try:
        return remote.connect(address, key, task.cancel)
    except FitroomError as error:
        if error.code == "unauthorized":
            error.message += (
                " Store its key on the Engines page or with `fitroom engine add URL --key`, "
                "or set FITROOM_REMOTE_KEY."
            )
        raise


def _address(workspace: Workspace, engine: str) -> str:
    if is_address(engine):
        return remote.api_address(engine)
    return remote.api_address(
        workspace.settings.read(RemoteSettings).addresses[engine.strip().casefold()]
    )


def _secret(address: str) -> str:
    return f"remote {address}"  # by address, so that a key can follow no name to another server


def _key(workspace: Workspace, address: str) -> str:
    stored = workspace.secrets.get(_secret(address))
    return _checked(stored or os.environ.get("FITROOM_REMOTE_KEY", ""))


def _checked(key: str) -> str:
    if not re.fullmatch(r"[!-~]{0,4096}", key := key.strip()):
        raise FitroomError("bad_key", "An API key is one word of plain letters, digits and signs.")
    return key


def _change(workspace: Workspace, without: str | None, added: dict[str, str]) -> None:
    with locked(workspace.locks / "engine-names.lock"):
        kept = {other.name: other.url for other in remotes(workspace) if other.name != without}
        workspace.settings.update(RemoteSettings, addresses=kept | added)
