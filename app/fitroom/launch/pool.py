"""Owns this computer's memory: it holds the running model, and grants leases on the rest."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace

from fitroom.backends.base import Download
from fitroom.backends.registry import backend_for
from fitroom.backends.snapshot import Snapshot
from fitroom.domain.cancel import Cancel
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.feed import Feed
from fitroom.domain.machine import Machine
from fitroom.domain.server import Launch, Phase, ServerState
from fitroom.domain.task import Choice, Progress, Question, Task
from fitroom.launch.freed_memory import without_server
from fitroom.launch.leases import Lease, Leases
from fitroom.launch.prepare import Fetched, fetch_missing, plan_fetched
from fitroom.launch.request import Request, last_request, remember_run
from fitroom.launch.server import Overrides, ServerKeeper
from fitroom.library.pull import pull
from fitroom.storage.workspace import Workspace

Remedy = Callable[[Request, Task], Request]  # work to do before a start, which may change it

_LOOK_FOR_PAUSE_S = 0.5
_POLL_S = 0.05
_PAUSE = Choice("stop", "Stop it for now")
_BESIDE = Choice("beside", "Measure beside it")
_BESIDE_NOTE = "Another Fitroom is serving a model, so later plans will not use these speeds."


class Pool:
    def __init__(
        self, workspace: Workspace, download: Download = pull, server: ServerKeeper | None = None
    ) -> None:
        self.workspace = workspace
        self.server = server or ServerKeeper(workspace)
        self.pending: Feed[tuple[Request, ...]] = Feed(())  # asked for, and not yet ready or failed
        self.latest: Request | None = None  # even if it failed before any start
        self.started: Request | None = None  # the one that the server's state is about
        self._download, self._leases = download, Leases(workspace.locks)
        self._lock = threading.Lock()
        self._closing = Cancel()
        self._pauser = threading.Thread(target=self._yield_memory, name="fitroom-pool", daemon=True)

    def snapshot(self, described: Machine | None = None) -> Snapshot:
        """For planning a launch that would replace the server."""
        return Snapshot(self.workspace, self.with_server_memory_freed, described)

    def with_server_memory_freed(self, machine: Machine) -> Machine:
        return without_server(machine, self.server.state.value, self.server.held())

    def last_request(self) -> Request | None:
        return self.started or last_request(self.workspace)

    def fetch(self, request: Request, task: Task, download: Download = pull) -> Fetched:
        """The server goes on answering. A download would disturb a measurement, so it waits."""
        if backend_for(self.workspace, request.engine).traits.runs_here:
            with self._leases.gate(task):
                pass
        return fetch_missing(self.workspace, request, task, self.with_server_memory_freed, download)

    def plan(self, fetched: Fetched, task: Task) -> Launch:
        """Call it while holding a lease, so that no measurement takes the memory that it counts."""
        return plan_fetched(self.workspace, fetched, task, self.with_server_memory_freed)

    def run(
        self,
        request: Request,
        task: Task,
        overrides: Overrides | None = None,
        remedy: Remedy = lambda request, task: request,
    ) -> ServerState:
        """Replace the server, which answers until then. Return once the new one is ready."""
        with self._as_pending(request):
            self.latest = request = remedy(request, task)
            fetched = self.fetch(request, task, self._download)
            with self._lease_to_serve(fetched.takes_memory, task) as lease:
                launch = self.plan(fetched, task)
                task.cancel.check()
                self.started = request
                state = self.server.start(launch, task, overrides, lease)
        remember_run(self.workspace, replace(request, ref=launch.model.ref))
        return state

    def replace_launch(self, launch: Launch, task: Task) -> ServerState:
        """Run the same request with another plan."""
        assert self.started is not None
        with self._as_pending(self.started), self._lease_to_serve(True, task) as lease:
            return self.server.start(launch, task, lease=lease)

    def close(self) -> None:
        self._closing.request()
        self.server.close()
        if self._pauser.ident is not None:
            self._pauser.join()

    def is_measuring(self) -> bool:
        """Here or in another Fitroom."""
        return self._leases.is_measuring()

    @contextmanager
    def shared_use(self, fetched: Fetched, task: Task) -> Iterator[None]:
        """For a model that runs beside the server until the block ends."""
        takes_memory = fetched.takes_memory
        with closing(self._leases.share("answering", task)) if takes_memory else nullcontext():
            yield

    @contextmanager
    def exclusive_use(self, task: Task) -> Iterator[bool]:
        """For a measurement. Servers pause for it, with consent, and new work waits.

        It gives False if another Fitroom's server was left running, so that speeds may be skewed.
        """
        with self._leases.gate(task):
            try:
                yield self._wait_until_alone(task)
            finally:
                if task.cancel.requested:  # Cancel must not end in a long load
                    self.server.stop_if_paused()

    def _wait_until_alone(self, task: Task) -> bool:
        if "serving" in self._leases.held():
            if task.ask(self._pause_question()).key == _BESIDE.key:
                task.tell(_BESIDE_NOTE)
                return False
            self._leases.ask_servers_to_pause()  # ours too: its own thread may wait out a load
        while self._leases.held():
            task.report(Progress("Waiting for another model to finish"))
            task.cancel.sleep(_POLL_S)
        return True

    def _pause_question(self) -> Question:
        ours = self.server.state.value.launch if self.server.takes_memory else None
        who = f"{ours.model.name} is running" if ours else "Another Fitroom is serving a model"
        text = (
            f"{who}, and measuring needs its memory. It starts again when the measurement is "
            "complete; until then, chats wait and connected programs get no answer."
        )
        if ours:
            return Question("server_running", text, (_PAUSE,))
        return Question("server_running", text, (_PAUSE, _BESIDE), unattended=_BESIDE.key)

    @contextmanager
    def _as_pending(self, request: Request) -> Iterator[None]:
        with self._lock:
            self.latest = request
            self.pending.publish((*self.pending.value, request))
        try:
            yield
        finally:
            with self._lock:
                still = list(self.pending.value)
                still.remove(request)
                self.pending.publish(tuple(still))

    @contextmanager
    def _lease_to_serve(self, takes_memory: bool, task: Task) -> Iterator[Lease | None]:
        """The server keeps it, unless the block fails."""
        lease = self._leases.share("serving", task) if takes_memory else None
        with self._lock:
            if self._pauser.ident is None:
                self._pauser.start()
        try:
            yield lease
        except BaseException:
            if lease:
                lease.close()
            raise

    def _yield_memory(self) -> None:
        """Pause the server for a measurement, in whichever process, and bring it back after."""
        task = Task(self._closing)
        with suppress(Cancelled):
            while True:
                self._closing.sleep(_LOOK_FOR_PAUSE_S)
                if self._leases.is_pause_wanted():
                    self.server.pause()
                elif self.server.state.value.phase is Phase.PAUSED and not self.is_measuring():
                    with suppress(FitroomError, OSError):  # the state has the diagnosis
                        self.server.resume(self._leases.share("serving", task))
