"""Lets the window use a server that another Fitroom started, by showing its state as ours."""

import threading
from contextlib import suppress
from dataclasses import replace

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.core.server import Phase, ServerState
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.launch.control import RunningServer, ServerStatus
from fitroom.launch.public_port import PublicPort
from fitroom.launch.request import Request, with_typed_options
from fitroom.launch.roster import Roster
from fitroom.storage.workspace import Workspace

_NOTICE = "Another Fitroom started this server. This window uses it, and can change or stop it."


class Mirror:
    def __init__(self, workspace: Workspace, roster: Roster, port: PublicPort) -> None:
        self.is_wanted = False
        self.server: RunningServer | None = None
        self.request: Request | None = None  # of its current model
        self._workspace = workspace
        self._roster = roster
        self._port = port
        self._lock = threading.Lock()
        self._lines_seen = 0

    def refresh(self, cancel: Cancel) -> RunningServer | None:
        """The other's server, if there is one and we have none."""
        with self._lock:
            keeper = self._roster.main.keeper
            before = self.server
            may_look = self.is_wanted and not self._port.is_open
            self.server = RunningServer.find(self._workspace, True) if may_look else None
            if self.server:
                if before is None or before.record != self.server.record:
                    self._lines_seen = 0
                with suppress(FitroomError):  # it is stopping
                    self._show(self.server.status(cancel))
                    log = self.server.log(None, self._lines_seen, cancel)
                    keeper.log.write("\n".join(log.lines))
                    self._lines_seen = log.count
            elif before:
                keeper.mirror(ServerState(), None)
                self._roster.update()
            return self.server

    def _show(self, status: ServerStatus) -> None:
        keeper = self._roster.main.keeper
        state = ServerState()
        current = status.current
        if current:
            loaded = current.loaded
            endpoint = current.endpoint
            shown = keeper.state.value.launch
            if endpoint and not loaded.launch.engine.traits.has_own_address:
                endpoint = replace(endpoint, model=CURRENT_MODEL)
            state = ServerState(
                loaded.phase,
                shown if shown == loaded.launch else loaded.launch,  # screens compare identities
                endpoint if loaded.phase in (Phase.READY, Phase.SLEEPING) else None,
                loaded.pid,
                loaded.argv,
                notices=(_NOTICE,),
            )
            self.request = with_typed_options(current.request or Request(loaded.launch.model.ref))
        keeper.mirror(state, status.activity)
        models = tuple(each.loaded for each in status.models)
        if models != self._roster.loaded.value:
            self._roster.loaded.publish(models)
        if status.recent != self._port.recent.value:
            self._port.recent.publish(status.recent)
