"""What the server does while its page is out of sight: the tray, its news, and starting it."""

from functools import partial

from PySide6.QtCore import QObject, Qt
from PySide6.QtWidgets import QApplication, QMenu, QSystemTrayIcon, QWidget

from fitroom.core.server import Phase, ServerState
from fitroom.core.task import Task
from fitroom.launch.request import Request, request_at_start
from fitroom.launch.server_settings import ServerSettings
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.watch import watch
from fitroom.ui.shell import Shell


def bring_forward(window: QWidget) -> None:
    window.setWindowState(window.windowState() & ~Qt.WindowState.WindowMinimized)
    window.show()
    window.raise_()
    window.activateWindow()


class Presence(QObject):
    def __init__(self, window: QWidget, shell: Shell) -> None:
        super().__init__(window)
        self.tray: QSystemTrayIcon | None = None
        self._window = window
        self._shell = shell
        self._state = ServerState()
        self._job = Job(window, shell.show_error)
        self._job.start(self._read, self._begin)
        watch(shell.runtime.server.state, self, self._hear)

    def _read(self, task: Task) -> tuple[ServerSettings, Request | None]:
        workspace = self._shell.runtime.workspace
        is_running = self._shell.runtime.pool.use_any_server()
        last = None if is_running else request_at_start(workspace)
        return workspace.settings.read(ServerSettings), last

    def _begin(self, saved: tuple[ServerSettings, Request | None]) -> None:
        settings, last = saved
        self.follow(settings)
        shell = self._shell
        if last and shell.runtime.pool.latest is None:
            shell.launch(partial(shell.runtime.pool.run, last), partial(shell.show_page, "chat"))

    def follow(self, settings: ServerSettings) -> None:
        # Without a tray to come back from, a closed window must end the app.
        stays = settings.keep_in_tray and QSystemTrayIcon.isSystemTrayAvailable()
        QApplication.setQuitOnLastWindowClosed(not stays)
        if stays and self.tray is None:
            self.tray = self._make_tray()
        if self.tray:
            self.tray.setVisible(stays)

    def _make_tray(self) -> QSystemTrayIcon:
        pool = self._shell.runtime.pool
        menu = QMenu(self._window)
        menu.addAction("Open Fitroom", lambda: bring_forward(self._window))
        menu.addAction("Stop the server", lambda: self._job.start(lambda _: pool.stop()))
        menu.addAction("Quit", QApplication.quit)
        tray = QSystemTrayIcon(self._window.windowIcon(), self, toolTip="Fitroom")
        tray.setContextMenu(menu)
        tray.activated.connect(self._clicked)
        return tray

    def _clicked(self, reason: QSystemTrayIcon.ActivationReason) -> None:
        if reason is QSystemTrayIcon.ActivationReason.Trigger:
            bring_forward(self._window)

    def _hear(self, state: ServerState) -> None:
        before = self._state
        self._state = state
        if self.tray:
            self.tray.setToolTip(f"Fitroom: the server is {state.phase}")
        # What happens during a start is told by whoever asked for it.
        if not state.restarts:
            return
        gave_up = state.failure if before.phase is not Phase.FAILED else None
        if gave_up:
            self._shell.show_error(gave_up)
            if self.tray and not self._window.isVisible():
                self.tray.showMessage("Fitroom", "The server has stopped. Open Fitroom to see why.")
        elif state.told > before.told and state.notices:
            self._shell.show_notice(state.notices[-1])


def attach(window: QWidget) -> Presence:
    """Call it once for the main window, after it is shown."""
    return Presence(window, window)  # type: ignore[arg-type]


def follow_settings(window: QWidget, settings: ServerSettings) -> None:
    presence = window.findChild(Presence)
    if presence:
        presence.follow(settings)
