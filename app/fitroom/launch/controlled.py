"""Carries out what other Fitrooms ask of this one's server."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Protocol

from fitroom.core.errors import FitroomError
from fitroom.core.server import Activity, LoadedModel, ServerState
from fitroom.core.task import Task
from fitroom.launch.control import (
    LogLines,
    Order,
    ServedModel,
    ServerStatus,
    decode,
    encode,
    in_brief,
)
from fitroom.launch.public_port import PublicPort
from fitroom.launch.request import Request, with_typed_options
from fitroom.launch.roster import Resident, Roster
from fitroom.launch.server_settings import Overrides
from fitroom.service.model_names import ModelNames

_REPLY_S = 0.1  # for the reply to leave before the port closes


class Controlled(Protocol):
    roster: Roster
    names: ModelNames
    port: PublicPort
    started: Request | None

    def run(self, request: Request, task: Task, overrides: Overrides | None) -> ServerState: ...

    def resident(self, name: str | None) -> Resident: ...

    def unload(self, name: str) -> str: ...

    def pin(self, name: str, pinned: bool) -> str: ...

    def stop(self) -> None: ...


def carry_out(pool: Controlled, command: str, body: bytes) -> bytes:
    if command not in _COMMANDS:
        raise FitroomError("other_version", "This server does not know that command.")
    return encode(_COMMANDS[command](pool, decode(body, Order)))


def status_of(pool: Controlled) -> ServerStatus:
    models = tuple(_served(pool, loaded) for loaded in pool.roster.loaded.value)
    current = pool.roster.find(None)
    activity = (current and current.keeper.activity()) or Activity()
    return ServerStatus(pool.port.endpoint, models, pool.port.recent.value, activity)


def _served(pool: Controlled, loaded: LoadedModel) -> ServedModel:
    resident = pool.roster.find(loaded.id)
    named = pool.names.get(loaded.id)
    endpoint = resident.keeper.state.value.endpoint if resident else None
    request = named.fetched.request if named and named.fetched else None
    if loaded.launch.engine.traits.has_own_address:
        request = pool.started
    elif endpoint := endpoint or pool.port.endpoint:
        endpoint = replace(endpoint, model=loaded.id)
    return ServedModel(replace(loaded, launch=in_brief(loaded.launch)), endpoint, request)


def _log(pool: Controlled, order: Order) -> LogLines:
    roster = pool.roster
    resident = pool.resident(order.model) if order.model else roster.find(None) or roster.main
    log = resident.keeper.log
    return LogLines(*log.since(order.since if order.since <= log.count else 0))


def _run(pool: Controlled, order: Order) -> None:
    assert order.request
    pool.run(with_typed_options(order.request), Task(), pool.port.overrides)


def _load(pool: Controlled, order: Order) -> str:
    named = pool.names.find(order.model) if order.model else None
    if pool.port.endpoint is None or (order.model and named is None):
        return ""
    with closing(pool.roster.queue(named.id if named else None)) as ticket:
        return ticket.granted.result().model_id


def _stop(pool: Controlled, order: Order) -> None:
    threading.Timer(_REPLY_S, pool.stop).start()


_COMMANDS: dict[str, Callable[[Controlled, Order], object]] = {
    "status": lambda pool, order: status_of(pool),
    "log": _log,
    "run": _run,
    "load": _load,
    "unload": lambda pool, order: pool.unload(order.model or ""),
    "pin": lambda pool, order: pool.pin(order.model or "", order.pinned),
    "stop": _stop,
}
