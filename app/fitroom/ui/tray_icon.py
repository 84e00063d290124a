"""Fitroom's icon in the tray, which says what the server is doing."""

from collections.abc import Callable, Mapping

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QMenu, QSystemTrayIcon

from fitroom.client.client import Client
from fitroom.core import units
from fitroom.service.protocol import Status
from fitroom.ui.kit.icons import icon
from fitroom.ui.kit.watch import watch


class TrayIcon(QSystemTrayIcon):
    def __init__(
        self,
        parent: QObject,
        client: Client,
        open_window: Callable[[], object],
        actions: Mapping[str, Callable[[], object]],
    ) -> None:
        super().__init__(icon("fitroom"), parent)
        self._open_window = open_window
        self._menu = QMenu()
        for title, action in {"Open Fitroom": open_window, **actions}.items():
            self._menu.addAction(title, action)
        self.setContextMenu(self._menu)
        self.activated.connect(self._clicked)
        watch(client.status, self, self._show)

    def _clicked(self, reason: QSystemTrayIcon.ActivationReason) -> None:
        if reason is QSystemTrayIcon.ActivationReason.Trigger:
            self._open_window()

    def _show(self, status: Status) -> None:
        count = sum(not model.phase.is_down for model in status.models)
        loaded = f"{units.count(count, 'model')} loaded" if count else "no model loaded"
        serving = f"serving at {status.endpoint.url}" if status.endpoint else "not serving"
        self.setToolTip(f"Fitroom: {serving}, with {loaded}")
