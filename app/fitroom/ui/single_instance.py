"""One window for each data folder: a second launch raises the first."""

import hashlib
import sys
import time

from PySide6.QtCore import QLockFile, QObject, Signal
from PySide6.QtNetwork import QLocalServer, QLocalSocket

from fitroom.storage.workspace import Workspace

_WAIT_S = 5  # the first may hold its lock and not yet be listening, or be on its way out


class SingleInstance(QObject):
    summoned = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        home = str(workspace.home.resolve()).encode(errors="replace")
        self._name = f"fitroom-{hashlib.sha256(home).hexdigest()[:16]}"
        self._folder = workspace.locks
        self._lock = QLockFile(str(workspace.locks / "window.lock"))
        self._lock.setStaleLockTime(0)  # stale only when its process has gone
        self._server = QLocalServer(self)
        self._server.setSocketOptions(QLocalServer.SocketOption.UserAccessOption)
        self._server.newConnection.connect(self._answer)

    def claim(self) -> bool:
        """True if this launch should open a window; False once another has been raised."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError:  # the window says what is wrong with the folder
            return True
        deadline = time.monotonic() + _WAIT_S
        while not self._lock.tryLock(0):
            if self._lock.error() != QLockFile.LockError.LockFailedError:
                return True
            if self._summon():
                return False
            if time.monotonic() > deadline:
                return True  # two windows do each other no harm, and none at all would
            time.sleep(0.05)
        QLocalServer.removeServer(self._name)  # left by one that was killed
        self._server.listen(self._name)
        return True

    def release(self) -> None:
        self._server.close()
        self._lock.unlock()

    def _summon(self) -> bool:
        if sys.platform == "win32":
            import ctypes

            ctypes.windll.user32.AllowSetForegroundWindow(-1)  # only the newcomer may allow this
        socket = QLocalSocket()
        socket.connectToServer(self._name)
        return socket.waitForConnected(500)

    def _answer(self) -> None:
        while self._server.hasPendingConnections():
            self._server.nextPendingConnection().deleteLater()
        self.summoned.emit()
