"""Owns what lives as long as the app does, and closes it in order."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from fitroom.storage.workspace import Workspace

if TYPE_CHECKING:
    from fitroom.chat.answers import Answers
    from fitroom.client.gauges import Gauges
    from fitroom.core.model import Model
    from fitroom.core.task import Task
    from fitroom.launch.pool import Pool
    from fitroom.launch.server import ServerKeeper
    from fitroom.models.library.downloads import DownloadQueue
    from fitroom.service.speed_check import SpeedCheck


class _Service(Protocol):
    def close(self) -> None: ...


S = TypeVar("S", bound=_Service)
# An answer is saved before its server goes, and the gauges stop asking a server that is leaving.
_CLOSING_ORDER = ("answers", "downloads", "gauges", "speed_check", "pool")


class Runtime:
    """Each service is made on first use, so that the window paints before their imports load."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._services: dict[str, _Service] = {}
        self._lock = threading.RLock()

    @property
    def pool(self) -> "Pool":
        from fitroom.launch.pool import Pool

        def queued(_: Workspace, model: "Model", task: "Task", vision: bool) -> "Model":
            return self.downloads.fetch(model, task, vision)

        return self._service("pool", lambda: Pool(self.workspace, queued))

    @property
    def server(self) -> "ServerKeeper":
        return self.pool.server

    @property
    def gauges(self) -> "Gauges":
        from fitroom.client.gauges import Gauges

        return self._service("gauges", lambda: Gauges(self.server, self.pool.alerts))

    @property
    def speed_check(self) -> "SpeedCheck":
        from fitroom.service.speed_check import SpeedCheck

        return self._service("speed_check", lambda: SpeedCheck(self.pool))

    @property
    def downloads(self) -> "DownloadQueue":
        from fitroom.models.library.downloads import DownloadQueue

        return self._service("downloads", lambda: DownloadQueue(self.workspace))

    @property
    def answers(self) -> "Answers":
        from fitroom.chat.answers import Answers

        return self._service("answers", lambda: Answers(self.pool))

    def _service(self, name: str, make: Callable[[], S]) -> S:
        with self._lock:
            if name not in self._services:
                self._services[name] = make()
            return cast(S, self._services[name])

    def close(self) -> None:
        for name in _CLOSING_ORDER:
            service = self._services.get(name)
            if service:
                service.close()
