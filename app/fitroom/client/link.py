"""Keeps a client attached to the service, and publishes what the service says of its models."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from fitroom.client.connection import Connection, ServiceLost
from fitroom.client.session import Session, Standing
from fitroom.client.starting import newer_version, reaching_service
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.feed import Feed
from fitroom.core.server import Phase, ServerState
from fitroom.core.task import Task
from fitroom.launch.request import Request, with_typed_options
from fitroom.service import protocol
from fitroom.service.protocol import LoadedModel, Status
from fitroom.storage.workspace import Workspace

_POLL_S = 0.05


class Link:
    def __init__(
        self,
        workspace: Workspace,
        on_loss: Callable[[Status], object],
        on_inheritance: Callable[[list[Any], Task], object],
    ) -> None:
        """`on_loss` is given the last status of a service that has ended unexpectedly."""
        self.status = Feed(Status())
        self.state = Feed(ServerState())  # Of the model that the user has chosen.
        self.failure: Feed[FitroomError | None] = Feed(None)  # Why the service has gone for good.
        self.shown_request: Request | None = None  # It outlasts the service.
        self._workspace = workspace
        self._on_loss = on_loss
        self._on_inheritance = on_inheritance
        self._session: Session | None = None
        self._is_closed = False
        self._attaching = threading.Lock()
        self._publishing = threading.RLock()

    def attach(self, task: Task, start: bool = True) -> bool:
        """Return whether a service runs. With `start`, one is started if need be."""
        while not self._attaching.acquire(timeout=_POLL_S):
            task.cancel.check()
        try:
            if self._is_closed:
                raise Cancelled
            if self._session and self._session.is_alive:
                return True
            inherited = self._attach_anew(task, start)
        finally:
            self._attaching.release()
        if inherited:
            self._on_inheritance(inherited, task)
        return inherited is not None

    def call(self, command: protocol.Command, task: Task) -> Any:
        session, connection = self._connect(task)
        return session.call(connection, command, task)

    @contextmanager
    def standing(
        self,
        command: protocol.Command,
        task: Task,
        needs_heartbeat: Callable[[Any], bool],
        on_failure: Callable[[], object] = lambda: None,
    ) -> Iterator[Standing]:
        session, connection = self._connect(task)
        with session.standing(connection, command, task, needs_heartbeat, on_failure) as standing:
            yield standing

    def close(self) -> None:
        self._is_closed = True
        with self._attaching:
            session = self._session
        if session:
            session.close()
        with self._publishing:
            self._session = None
            self._publish(Status())

    def _attach_anew(self, task: Task, start: bool) -> list[Any] | None:
        """Return what an older service has left to this client, or None if no service runs."""
        while True:
            # A service that has just lost its last client ends, and then another is started.
            with suppress(ServiceLost), reaching_service(self._workspace, task, start) as reached:
                if reached is None:
                    return None
                session = Session(reached, task.cancel, self._hear_status, self._hear_end)
                with self._publishing:
                    self._session = session
                    self._publish(session.first_status)
                session.start_following()
                return reached.inherited
            task.cancel.sleep(_POLL_S)

    def _connect(self, task: Task) -> tuple[Session, Connection]:
        """A service that has died unnoticed has been sent nothing, so another takes the call."""
        self.attach(task)
        assert self._session is not None
        with suppress(ServiceLost):
            return self._session, self._session.connect(task.cancel)
        self.attach(task)
        return self._session, self._session.connect(task.cancel)

    def _hear_status(self, session: Session, status: Status) -> None:
        with self._publishing:
            if session is self._session and status.serial > self.status.value.serial > 0:
                self._publish(status)

    def _hear_end(self, session: Session) -> None:
        with self._publishing:
            last = self.status.value
            if session is self._session:
                self._publish(Status())
        if session.retired_for:
            self.failure.publish(newer_version(session.retired_for))
        else:
            self._on_loss(last)

    def _publish(self, status: Status) -> None:
        before = self.status.value
        models = tuple(_as_before(model, before.model(model.key)) for model in status.models)
        status = replace(status, models=models)
        shown = status.model(status.shown_key)
        is_up = shown is not None and shown.phase is not Phase.STOPPED
        state = shown.state if shown and is_up else ServerState()
        if shown:
            self.shown_request = shown.request
        self.status.publish(status)
        if state != self.state.value:
            self.state.publish(state)


def _as_before(model: LoadedModel, before: LoadedModel | None) -> LoadedModel:
    """Keep the objects that have not changed, so that listeners can compare them by identity."""
    model = replace(model, request=with_typed_options(model.request))
    if before is None:
        return model
    state = model.state
    if state.launch == before.state.launch:
        state = replace(state, launch=before.state.launch)
    if state.failure and before.state.failure and vars(state.failure) == vars(before.state.failure):
        state = replace(state, failure=before.state.failure)
    return replace(model, state=before.state if state == before.state else state)
