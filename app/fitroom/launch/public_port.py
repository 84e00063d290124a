"""Opens the gateway on the address that clients know, and keeps it open from model to model."""

import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.feed import Feed
from fitroom.core.server import Endpoint, RequestRecord
from fitroom.core.task import Task
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.launch.server_port import PortClaim
from fitroom.launch.server_record import write_record
from fitroom.launch.server_settings import (
    SHARING_WARNING,
    Overrides,
    ServerSettings,
    api_key,
    new_key,
)
from fitroom.net.ports import LOOPBACK, free_port, http_url, network_addresses, reached_at
from fitroom.service.proxy.access import Access
from fitroom.service.proxy.interface import Models
from fitroom.storage.workspace import Workspace

if TYPE_CHECKING:
    from fitroom.service.proxy.listener import Gateway

MAX_RECORDS = 100


class PublicPort:
    def __init__(self, workspace: Workspace, models: Models) -> None:
        self.recent: Feed[tuple[RequestRecord, ...]] = Feed(())  # the newest first
        self.overrides, self.settings = Overrides(), ServerSettings()  # as it was last opened
        self._workspace = workspace
        self._models = models
        self._claim = PortClaim(workspace)
        self._gateway: Gateway | None = None
        self._asked: tuple[str, int] | None = None  # None while it is open only for control
        self._undo = ExitStack()
        self._lock = threading.RLock()
        self._control_key = new_key()

    @property
    def is_open(self) -> bool:
        return self._gateway is not None

    @property
    def endpoint(self) -> Endpoint | None:
        gateway = self._gateway
        if gateway is None or self._asked is None:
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
            gateway.access = access
            self._asked = asked
            self.overrides = overrides
            self.settings = settings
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
            gateway = self._gateway
            self._gateway = None
            self._asked = None
            if gateway:
                gateway.close()
            self._claim.release()
            return self._undo.pop_all()

    def _listen(self, host: str, port: int, access: Access) -> "Gateway":
        from fitroom.service.proxy.listener import Gateway  # aiohttp takes time and memory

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
