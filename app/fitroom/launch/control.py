"""What one Fitroom may ask of another's server: the messages, and the asking side."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fitroom.core.calibration import Calibration
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.server import Activity, Endpoint, Launch, LoadedModel, RequestRecord
from fitroom.launch.request import Request
from fitroom.launch.server_record import ServerRecord, live_records
from fitroom.service.proxy.interface import CONTROL_PATH
from fitroom.storage.workspace import Workspace

T = TypeVar("T")
_QUICK_S = 10


@dataclass(frozen=True)
class ServedModel:
    loaded: LoadedModel
    endpoint: Endpoint | None  # which names this model, and so brings it back if it has made way
    request: Request | None  # None if a client asked for it


@dataclass(frozen=True)
class ServerStatus:
    endpoint: Endpoint | None
    models: tuple[ServedModel, ...]
    recent: tuple[RequestRecord, ...]
    activity: Activity  # of the current model

    @property
    def current(self) -> ServedModel | None:
        return next((each for each in self.models if each.loaded.is_current), None)


@dataclass(frozen=True)
class Order:
    model: str | None = None  # None is the current one
    request: Request | None = None
    pinned: bool = False
    since: int = 0  # lines of the log that have been seen


@dataclass(frozen=True)
class LogLines:
    lines: list[str]
    count: int


def in_brief(launch: Launch) -> Launch:
    """Without what only planning needs."""
    return replace(
        launch,
        shape=launch.shape and replace(launch.shape, tensors=(), draft=None),
        calibration=Calibration(),
        facts=None,
        plan=replace(launch.plan, detail=None),
        plan_without_mtp=None,
    )


def encode(message: object) -> bytes:
    # The json module, unlike msgspec, can write a file's name that is not valid Unicode.
    return json.dumps(msgspec.to_builtins(message, enc_hook=str)).encode()


def decode(content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.convert(json.loads(content), kind, dec_hook=_restored)
    except ValueError as error:
        message = "The server that is running belongs to another version of Fitroom. Restart it."
        raise FitroomError("other_version", message, detail=str(error)) from None


def _restored(kind: type, value: Any) -> Any:
    return Path(value) if kind is Path else value


class RunningServer:
    def __init__(self, workspace: Workspace, record: ServerRecord) -> None:
        self.record = record
        self._workspace = workspace

    @classmethod
    def find(cls, workspace: Workspace, others_only: bool = False) -> "RunningServer | None":
        """Of several, the one that started first."""
        records = (r for r in live_records(workspace) if not others_only or r.pid != os.getpid())
        return next((cls(workspace, record) for record in records), None)

    @classmethod
    def required(cls, workspace: Workspace) -> "RunningServer":
        server = cls.find(workspace)
        if server:
            return server
        raise FitroomError("no_server", "No server is running. `fitroom serve` starts one.")

    def status(self, cancel: Cancel) -> ServerStatus:
        return decode(self._ask("status", Order(), cancel, _QUICK_S), ServerStatus)

    def log(self, model: str | None, since: int, cancel: Cancel) -> LogLines:
        return decode(self._ask("log", Order(model, since=since), cancel, _QUICK_S), LogLines)

    def run(self, request: Request, cancel: Cancel) -> None:
        """Make it the current model. Its files must be here, and its paths absolute."""
        self._ask("run", Order(request=request), cancel)

    def load(self, model: str | None, cancel: Cancel) -> str | None:
        """As a client's request would. Its id, or None if the server does not have it."""
        return decode(self._ask("load", Order(model), cancel), str) or None

    def unload(self, model: str, cancel: Cancel) -> str:
        return decode(self._ask("unload", Order(model), cancel), str)

    def pin(self, model: str, pinned: bool, cancel: Cancel) -> str:
        return decode(self._ask("pin", Order(model, pinned=pinned), cancel), str)

    def stop(self, cancel: Cancel) -> None:
        """Returns once its memory is free."""
        self._ask("stop", Order(), cancel, _QUICK_S)
        while self.record in live_records(self._workspace):
            cancel.sleep(0.05)

    def _ask(self, command: str, order: Order, cancel: Cancel, wait_s: int | None = None) -> bytes:
        import requests

        from fitroom.net.http import session

        url = f"{self.record.url}{CONTROL_PATH}{command}"
        key = {"Authorization": f"Bearer {self.record.control_key}"}
        try:
            with session(cancel, direct=True) as client:
                reply = client.post(url, encode(order), headers=key, timeout=(_QUICK_S, wait_s))
            if reply.ok:
                return reply.content
            error: dict[str, Any] = reply.json()["error"]
        except requests.RequestException:
            cancel.check()
            message = f"The server at {self.record.url} does not answer."
            raise FitroomError("unreachable", message, Fix.RETRY) from None
        raise FitroomError(error["reason"], error["message"])
