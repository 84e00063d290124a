"""Opens the gateway on the address that clients know, and keeps it open from model to model."""

import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.feed import Feed
from fitroom.domain.server import Endpoint, RequestRecord
from fitroom.domain.task import Task
from fitroom.engines.interface import CURRENT_MODEL, LOOPBACK, http_url, reached_at
from fitroom.engines.ports import free_port, network_addresses
from fitroom.gateway.access import Access
from fitroom.gateway.interface import Models
from fitroom.launch.server_port import PortClaim
from fitroom.launch.server_record import write_record
from fitroom.launch.server_settings import (
    SHARING_WARNING,
    Overrides,
    ServerSettings,
    api_key,
    new_key,
)
from fitroom.storage.workspace import Workspace

if TYPE_CHECKING:
    from fitroom.gateway.listener import Gateway

MAX_RECORDS = 100


class PublicPort:
    def __init__(self, workspace: Workspace, models: Models) -> None:
        self.recent: Feed[tuple[RequestRecord, ...]] = Feed(())  # the newest first
        self.overrides, self.settings = Overrides(), ServerSettings()  # as it was last opened
        self._workspace, self._models, self._claim = workspace, models, PortClaim(workspace)
        self._gateway: Gateway | None = None
        self._asked: tuple[str, int] | None = None  # None while it is open only for control
        self._undo, self._lock, self._control_key = ExitStack(), threading.RLock(), new_key()

    @property
    def is_open(self) -> bool:
        return self._gateway is not None

    @property
    def endpoint(self) -> Endpoint | None:
        if (gateway := self._gateway) is None or self._asked is None:
            return None
        url = http_url(reached_at(gateway.host), gateway.port)
        return Endpoint(url, gateway.access.api_key, CURRENT_MODEL)

    def in_front_of(self, engine: Endpoint) -> Endpoint:
        return replace(self.endpoint or engine, dialect=engine.dialect)

    def open(self, overrides: Overrides, task: Task) -> None:
        """It moves only if the address that is asked for has changed."""
        settings = overrides.over_saved(self._workspace)
        origins = tuple(settings.browser_origins.replace(",", " ").split()) or ("localhost",)
        access = Access(api_key(self._workspace), self._control_key, origins, settings.is_shared)
        asked = (settings.host, settings.port if overrides.port is None else overrides.port)
        with self._lock:
            gateway = self._gateway
            if gateway is None or asked not in (self._asked, (gateway.host, gateway.port)):
                self.close()
                port = self._claim.claim(settings, overrides.port, task)
                gateway = self._listen(settings.host, port, access)
            gateway.access, self._asked = access, asked
            self.overrides, self.settings = overrides, settings
        if settings.is_shared:
            urls = [http_url(host, gateway.port) for host in network_addresses(gateway.host)]
            task.tell(
                f"{SHARING_WARNING} Other computers use {' or '.join(urls) or 'its address'}."
            )

    def open_for_control(self) -> None:
        """An engine with its own address needs no port of ours, but `ps` and `stop` need one."""
        with self._lock:
            if self._gateway is None:
                self._listen(LOOPBACK, free_port(), Access(new_key(), self._control_key))

    def close(self) -> None:
        self.detach().close()

    def detach(self) -> ExitStack:
        """Stop listening. Other Fitrooms count the server as stopped once the result is closed."""
        with self._lock:
            gateway, self._gateway, self._asked = self._gateway, None, None
            if gateway:
                gateway.close()
            self._claim.release()
            return self._undo.pop_all()

    def _listen(self, host: str, port: int, access: Access) -> "Gateway":
        from fitroom.gateway.listener import Gateway  # aiohttp takes time and memory

        try:
            self._gateway = Gateway(host, port, self._models, access, self._note)
        except OSError as error:
            message = f"Port {port} has just been taken by another program."
            raise FitroomError("port_taken", message, Fix.RETRY, str(error)) from error
        url = http_url(reached_at(host), port)
        record = write_record(self._workspace, url, self._control_key, time.time())
        self._undo.callback(_remove, record)
        return self._gateway

    def _note(self, record: RequestRecord) -> None:
        self.recent.publish((record, *self.recent.value)[:MAX_RECORDS])


def _remove(path: Path) -> None:
    for _ in range(20):  # Windows refuses while another Fitroom is reading it
        with suppress(OSError):
            path.unlink(missing_ok=True)
            return
        time.sleep(0.01)
