"""Describes the service to each client, and tells it of every change."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import replace

from fitroom.core.server import Endpoint, Phase
from fitroom.service.calls import Call
from fitroom.service.holds import PrivatePort
from fitroom.service.models import ServedModels
from fitroom.service.ports import Port, Ports
from fitroom.service.protocol import Changed, LoadedModel, Role, Status, in_brief
from fitroom.service.sessions import ServedModel, Session

# A change of phase is sent at once. Counts and figures gather for this long, so that no request
# waits while they are encoded.
_GATHER_S = 0.15
_BEHIND_S = 2


class StatusPublisher:
    def __init__(
        self,
        models: ServedModels,
        ports: Ports,
        private: PrivatePort,
        in_background: Callable[[], bool],
    ) -> None:
        self.followers: dict[Session, Call] = {}
        self._models = models
        self._ports = ports
        self._private = private
        self._in_background = in_background
        self._serials = itertools.count(1)
        self._outline: object = None
        self._timer: asyncio.TimerHandle | None = None

    def note_change(self) -> None:
        outline = [
            (model.key, model.phase, model.runner.state.told, model.runner.state.restarts)
            for model in self._models.all.values()
        ]
        if outline != self._outline:
            self._outline = outline
            self.publish()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_S, self.publish)

    def publish(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for session, call in self.followers.items():
            if call.is_reading:
                call.send(Changed(self.status_for(session)))
            elif self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_BEHIND_S, self.publish)

    def status_for(self, session: Session) -> Status:
        own = self._ports.of(session)
        port = self._port_of(session)
        shown = session.selection.shown
        models = (each for each in self._models.all.values() if each.runner.state.launch)
        return Status(
            next(self._serials),
            port.endpoint if port else None,
            tuple(self.describe(model, session) for model in models),
            shown.key if shown else "",
            tuple(self._ports.recent),
            self._models.alerts(),
            is_serving=session.is_serving,
            is_apart=session.selection is not self._models.selection,
            is_listening=own is not None,
            is_needed=own is not None and own.was_used and len(own.leases) == 1,
            is_kept=own is not None and any(x.role is Role.BACKGROUND for x in own.leases),
            is_measuring=bool(self._models.scheduler.measurements),
            in_background=self._in_background(),
            was_stopped=session.was_stopped,
        )

    def _port_of(self, session: Session) -> Port | None:
        alike = (port for port in self._ports.open if port.selection is session.selection)
        return self._ports.of(session) or next(alike, None) or next(iter(self._ports.open), None)

    def describe(self, model: ServedModel, session: Session, token: str = "") -> LoadedModel:
        """`token` is that of a hold, whose requests are to go to its `chat_endpoint`."""
        port = self._port_of(session)
        runner = model.runner
        assert runner.state.launch is not None
        phase = model.phase
        state = replace(
            runner.state,
            phase=phase,
            launch=in_brief(runner.state.launch),
            failure=model.failure if phase is Phase.FAILED else None,
        )
        if token or phase in (Phase.READY, Phase.SLEEPING):
            private = self._private.endpoint_of(model, token or model.token)
            state = replace(state, endpoint=_public_endpoint(model, port), chat_endpoint=private)
        others = (owner for owner in model.owners if owner not in (session, port))
        granted = self._models.scheduler.granted(model)
        return LoadedModel(
            model.key,
            model.id,
            runner.fetched.request,
            state,
            runner.figures,
            is_current=model is session.selection.chosen,
            is_shared=model.is_shared and model.successor is None,
            is_owned=bool(model.owners),
            is_mine_alone=not any(others) and (port is None or list(port.leases) == [session]),
            has_run=model.has_been_ready or runner.state.restarts > 0,
            keep_loaded=model.keep_loaded,
            requests=len({id(request.parent or request) for request in granted}),
            variables=runner.caller.engine_variables,
        )


def _public_endpoint(model: ServedModel, port: Port | None) -> Endpoint | None:
    engine = model.runner.endpoint
    if engine is None or model.has_own_address:
        return engine
    if port is None:
        return None
    endpoint = replace(port.endpoint, dialect=engine.dialect)
    is_chosen = model in (port.selection.chosen, *port.selection.attempts)
    return endpoint if is_chosen else replace(endpoint, model=model.id)
