"""Owns what lives as long as the app does, and closes it in order."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from fitroom.core.errors import FitroomError
from fitroom.storage.workspace import Workspace

if TYPE_CHECKING:
    from fitroom.chat.answers import Answers
    from fitroom.client.client import Client
    from fitroom.client.gauges import Gauges
    from fitroom.core.model import Model
    from fitroom.core.task import Task
    from fitroom.models.library.downloads import DownloadQueue


class _Part(Protocol):
    def close(self) -> None: ...


S = TypeVar("S", bound=_Part)
# An answer is saved before its model goes.
_CLOSING_ORDER = ("answers", "downloads", "gauges", "client")


class Runtime:
    """Each part is made on first use, so that the window paints before their imports load."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._parts: dict[str, _Part] = {}
        self._lock = threading.RLock()

    @property
    def client(self) -> "Client":
        from fitroom.client.client import Client

        def queued(_: Workspace, model: "Model", task: "Task", vision: bool) -> "Model":
            return self.downloads.fetch(model, task, vision)

        return self._part("client", lambda: Client(self.workspace, queued))

    @property
    def gauges(self) -> "Gauges":
        from fitroom.client.gauges import Gauges

        return self._part("gauges", lambda: Gauges(self.client))

    @property
    def downloads(self) -> "DownloadQueue":
        from fitroom.models.library.downloads import DownloadQueue

        return self._part("downloads", lambda: DownloadQueue(self.workspace))

    @property
    def answers(self) -> "Answers":
        from fitroom.chat.answers import Answers

        return self._part("answers", lambda: Answers(self.client))

    def resume_erasing(self) -> None:
        """Erase what a killed or an earlier Fitroom left, even if the Chat page is never opened."""
        from fitroom.chat.eraser import has_leftovers

        # The first page to use the store says what is wrong with it.
        with suppress(FitroomError, OSError):
            if has_leftovers(self.workspace):
                self.answers.controller.start()

    def _part(self, name: str, make: Callable[[], S]) -> S:
        with self._lock:
            if name not in self._parts:
                self._parts[name] = make()
            return cast(S, self._parts[name])

    def close(self) -> None:
        for name in _CLOSING_ORDER:
            part = self._parts.get(name)
            if part:
                part.close()
