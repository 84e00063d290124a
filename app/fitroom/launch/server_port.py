"""Chooses the server's port, and tells another Fitroom's from another program's."""

from contextlib import ExitStack

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.task import Choice, Question, Task, answer_unattended
from fitroom.launch.server_settings import ServerSettings, keep_port
from fitroom.net.ports import free_port, is_free
from fitroom.storage.workspace import Workspace


class PortClaim:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._held = ExitStack()
        self._stand_in: int | None = None  # taken when the usual port was not free

    def claim(self, settings: ServerSettings, asked: int | None, task: Task) -> int:
        """The port that was asked for, else the usual one, else another if that is allowed."""
        port = settings.port if asked is None else asked
        host = settings.host
        if not 0 <= port <= 65535:
            message = f"The server's port must be from 1 to 65535, not {port}."
            raise FitroomError("bad_settings", message, Fix.OPEN_SETTINGS)
        if port == 0:
            return free_port(host)
        no_other_fitroom = self._lock_port(port)
        if no_other_fitroom and is_free(port, host):
            return port
        self.release()
        holder = "another program, or reserved" if no_other_fitroom else "another Fitroom"
        taken = f"Port {port} is taken by {holder}."
        if asked is not None:
            raise FitroomError("port_taken", f"{taken} Choose another.", Fix.OTHER_PORT)
        if self._stand_in is None or not is_free(self._stand_in, host):
            self._stand_in = free_port(host)
        # Beside another Fitroom nothing changes for clients: that one still serves them.
        if no_other_fitroom and settings.port_is_fixed:
            self._get_consent(taken, self._stand_in, task)
        else:
            task.tell(f"{taken} This server uses port {self._stand_in}.")
        return self._stand_in

    def release(self) -> None:
        self._held.close()

    def _lock_port(self, port: int) -> bool:
        from filelock import FileLock, Timeout

        self.release()
        self._workspace.locks.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._workspace.locks / f"port-{port}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._held.callback(lock.release)
        return True

    def _get_consent(self, taken: str, other: int, task: Task) -> None:
        text = f"{taken} Programs that you connected to Fitroom will not find it on another port."
        if task.ask is answer_unattended:
            raise FitroomError("port_taken", text, Fix.OTHER_PORT)
        choices = (Choice("once", f"Use {other} this time"), Choice("keep", f"Move to {other}"))
        if task.ask(Question("port_taken", text, choices)).key == "keep":
            keep_port(self._workspace, other)
