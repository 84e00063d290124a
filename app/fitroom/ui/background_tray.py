"""The small process that shows a server in the tray while it runs in the background.

It is a client like any other. It ends with the background serving, or at once without a tray.
"""

import time
from collections.abc import Callable
from contextlib import closing

from PySide6.QtCore import QLockFile
from PySide6.QtWidgets import QApplication, QSystemTrayIcon, QWidget

from fitroom.client.client import Client
from fitroom.core.task import Task
from fitroom.process.programs import own_command, start_detached
from fitroom.service.protocol import Status
from fitroom.storage.app_log import start_log
from fitroom.storage.workspace import Workspace
from fitroom.ui.kit.job import Job, finish_jobs
from fitroom.ui.kit.watch import watch
from fitroom.ui.tray_icon import TrayIcon

_TRAY_WAIT_S = 30  # At login, the desktop's panel may come up after this process.
_LOCK_WAIT_MS = 3000  # After an upgrade, the older one is just ending.


def run_tray() -> int:
    workspace = Workspace.default()
    start_log(workspace.logs)
    app = QApplication(["fitroom"])
    app.setQuitOnLastWindowClosed(False)
    lock = QLockFile(str(workspace.locks / "tray.lock"))
    lock.setStaleLockTime(0)  # It is stale only when its process has gone.
    if not lock.tryLock(_LOCK_WAIT_MS):
        return 0
    with closing(Client(workspace)) as client:
        if client.connect(Task(), start=False) and _wait_for_tray(client):
            owner = QWidget()
            show_in_tray(owner, client, app.exit)
            app.exec()
            finish_jobs()
    lock.unlock()
    return 0


def show_in_tray(owner: QWidget, client: Client, end: Callable[[], object]) -> TrayIcon:
    def open_window() -> None:
        start_detached((*own_command(console=False), "--home", str(client.workspace.home)))

    def end_with_serving(status: Status) -> None:
        if not status.in_background:
            end()

    job = Job(owner, lambda error: tray.showMessage("Fitroom", error.message))
    tray = TrayIcon(owner, client, open_window, {"Stop the server": lambda: job.start(client.stop)})
    tray.show()
    watch(client.status, owner, end_with_serving)
    return tray


def _wait_for_tray(client: Client) -> bool:
    deadline = time.monotonic() + _TRAY_WAIT_S
    while client.status.value.in_background and time.monotonic() < deadline:
        if QSystemTrayIcon.isSystemTrayAvailable():
            return True
        QApplication.processEvents()
        time.sleep(0.25)
    return False
