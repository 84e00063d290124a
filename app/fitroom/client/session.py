"""A client's stay with one service process: its calls, and the status that it is sent."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fitroom.client.connection import Connection, ServiceLost
from fitroom.client.starting import Reached
from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Task
from fitroom.service import protocol

_EXIT_S = 10


@dataclass
class Standing:
    """A call that goes on after its first result."""

    value: Any
    finish: protocol.Finish = field(default_factory=protocol.Finish)  # It is sent at the end.
    failure: FitroomError | None = None  # Why the service ended the call first.


class Session:
    def __init__(
        self,
        reached: Reached,
        cancel: Cancel,
        on_status: Callable[["Session", protocol.Status], object],
        on_end: Callable[["Session"], object],
    ) -> None:
        """`on_end` hears that the service has gone, on the session's own thread."""
        self.is_alive = True
        self.retired_for: str | None = None  # The version that the service has made way for.
        self._reached = reached
        self._name = secrets.token_hex()
        self._on_status = on_status
        self._on_end = on_end
        self._is_closing = False
        self._thread = threading.Thread(target=self._follow, name="fitroom-session", daemon=True)
        try:
            reached.connection.begin(protocol.Attach(), self._name)
            first = reached.connection.receive(cancel)
        except BaseException:
            reached.connection.close()
            raise
        assert isinstance(first, protocol.Changed)
        self.first_status = first.status

    def start_following(self) -> None:
        self._thread.start()

    def connect(self, cancel: Cancel) -> Connection:
        try:
            return Connection(self._reached.address, cancel)
        except ServiceLost:
            self.is_alive = False
            raise

    def call(self, connection: Connection, command: protocol.Command, task: Task) -> Any:
        with closing(connection):
            connection.begin(command, self._name)
            return self._result(connection, task)

    @contextmanager
    def standing(
        self,
        connection: Connection,
        command: protocol.Command,
        task: Task,
        needs_heartbeat: Callable[[Any], bool],
        on_failure: Callable[[], object] = lambda: None,
    ) -> Iterator[Standing]:
        """Keep a call open for the block. A result of None ends it at once."""
        with closing(connection):
            connection.begin(command, self._name)
            standing = Standing(self._result(connection, task))
            if standing.value is None:
                yield standing
                return
            is_over = threading.Event()

            def listen() -> None:
                try:
                    self._beat_until_done(connection, needs_heartbeat(standing.value))
                except FitroomError as failure:
                    if not is_over.is_set():
                        standing.failure = failure
                        on_failure()

            listener = threading.Thread(target=listen, name="fitroom-standing", daemon=True)
            listener.start()
            try:
                yield standing
            finally:
                is_over.set()
                connection.send(standing.finish)
                listener.join(_EXIT_S)

    def close(self) -> None:
        """Leave, and return once the memory of this client's own models is free."""
        self._is_closing = True
        was_last = False
        if self.is_alive:
            with suppress(FitroomError):
                was_last = self.call(self.connect(Cancel()), protocol.Leave(), Task())
        self._reached.connection.close()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_EXIT_S)
        if was_last and self._reached.process:
            self._reached.process.wait(_EXIT_S)

    def _result(self, connection: Connection, task: Task) -> Any:
        outcome = connection.outcome(task)
        if outcome.status:
            self._on_status(self, outcome.status)
        if isinstance(outcome, protocol.Failed):
            raise outcome.error
        return outcome.value

    def _beat_until_done(self, connection: Connection, beats: bool) -> None:
        """Answer the service's heartbeats, which shows that this process is not suspended."""
        while True:
            message = connection.receive(None)
            if isinstance(message, protocol.Heartbeat) and beats:
                connection.send(message)
            elif isinstance(message, protocol.Done | protocol.Failed):
                if message.status:
                    self._on_status(self, message.status)
                raise message.error if isinstance(message, protocol.Failed) else Cancelled()

    def _follow(self) -> None:
        with suppress(ServiceLost), closing(self._reached.connection) as connection:
            while True:
                message = connection.receive(None)
                if isinstance(message, protocol.Changed):
                    self._on_status(self, message.status)
                elif isinstance(message, protocol.Retired):
                    self.retired_for = message.version
        self.is_alive = False
        if not self._is_closing:
            self._on_end(self)
