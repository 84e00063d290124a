"""Owns this computer's memory: it holds the running models, and grants leases on the rest."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.feed import Feed
from fitroom.core.gauges import Alert
from fitroom.core.machine import Machine
from fitroom.core.server import Endpoint, Launch, ServerState
from fitroom.core.task import Choice, Progress, Question, Task
from fitroom.engines.base import Download
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.engines.registry import backend_for
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.controlled import carry_out
from fitroom.launch.leases import Lease, Leases
from fitroom.launch.loader import Loader
from fitroom.launch.making_room import machine_after
from fitroom.launch.mirror import Mirror
from fitroom.launch.prepare import Fetched, fetch_missing, plan_fetched
from fitroom.launch.public_port import PublicPort
from fitroom.launch.request import Request, last_request, remember_run
from fitroom.launch.roster import Resident, Roster
from fitroom.launch.served_models import ServedModels
from fitroom.launch.server import Overrides, ServerKeeper
from fitroom.models.library.pull import pull
from fitroom.service.model_names import ModelNames
from fitroom.storage.workspace import Workspace

Remedy = Callable[[Request, Task], Request]  # work to do before a start, which may change it

_LOOK_FOR_PAUSE_S = 0.5
_LOOK_FOR_OTHERS_S = 1.0
_POLL_S = 0.05
_PAUSE = Choice("stop", "Stop it for now")
_BESIDE = Choice("beside", "Measure beside it")
_BESIDE_NOTE = "Another Fitroom is serving a model, so later plans will not use these speeds."


class Pool:
    def __init__(
        self, workspace: Workspace, download: Download = pull, server: ServerKeeper | None = None
    ) -> None:
        self.workspace = workspace
        self.server = server or ServerKeeper(workspace)  # of the current model
        self.pending: Feed[tuple[Request, ...]] = Feed(())  # asked for, and not yet ready or failed
        self.latest: Request | None = None  # even if it failed before any start
        self.started: Request | None = None  # the one that the server's state is about
        self.names = ModelNames(workspace)
        self.roster = Roster(self.server, self.names)
        models = ServedModels(self.roster, self.names, partial(carry_out, self))
        self.port = self.server.port = PublicPort(workspace, models)
        self._loader = Loader(workspace, self.roster, self.names, self.port, self._as_current)
        self._mirror = Mirror(workspace, self.roster, self.port)
        self._download = download
        self._leases = Leases(workspace.locks)
        self._lock = threading.Lock()
        self._closing = Cancel()
        self._starting: set[Cancel] = set()
        self._threads: dict[str, threading.Thread] = {}

    def snapshot(self, described: Machine | None = None) -> Snapshot:
        """For planning a launch that would replace the server."""
        return Snapshot(self.workspace, self.with_server_memory_freed, described)

    def with_server_memory_freed(self, machine: Machine) -> Machine:
        return machine_after(machine, self._replaced(), self.roster.residents)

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
        """Replace the current model, which answers until then. Return once the new one is ready."""
        with self._as_pending(request):
            self.latest = request = remedy(request, task)
            fetched = self.fetch(request, task, self._download)
            elsewhere = self._mirror.refresh(task.cancel)
            if elsewhere:
                task.report(Progress(f"Loading {fetched.model.name}"))
                elsewhere.run(request.from_anywhere(fetched.model.ref), task.cancel)
                self._refresh_mirror()
                return self.server.state.value
            with self._lease_to_serve(fetched.takes_memory, task) as lease:
                launch = self.plan(fetched, task)
                task.cancel.check()
                with self._replacing(launch, task):
                    self.started = request
                    model_id = self.names.remember(fetched, launch)
                    state = self.server.start(launch, task, overrides, lease)
                    self.names.current_id = model_id
        remember_run(self.workspace, replace(request, ref=launch.model.ref))
        return state

    def replace_launch(self, launch: Launch, task: Task) -> ServerState:
        """Run the same request with another plan."""
        assert self.started is not None
        if self.server.is_mirror:
            raise FitroomError("busy", "Another Fitroom runs this model, and plans it. Restart it.")
        with (
            self._as_pending(self.started),
            self._lease_to_serve(True, task) as lease,
            self._replacing(launch, task),
        ):
            return self.server.start(launch, task, self.port.overrides, lease)

    def listen(self, overrides: Overrides, task: Task) -> Endpoint:
        """Open the port with no model. Requests then load the ones that they name."""
        self._start_threads()
        self.port.open(overrides, task)
        assert self.port.endpoint
        return self.port.endpoint

    @property
    def is_listening(self) -> bool:
        return self.port.endpoint is not None or self.server.is_mirror

    def use_any_server(self) -> bool:
        """From now on, another Fitroom's server counts as ours. Returns whether there is one."""
        self._mirror.is_wanted = True
        self._keep_doing("mirror", self._follow_others)
        return self._refresh_mirror()

    def resident(self, name: str | None) -> Resident:
        """The loaded model of this name. None is the current one."""
        found = self.roster.find(None if name == CURRENT_MODEL else name)
        if found is None and name and (named := self.names.find(name)):
            found = self.roster.find(named.id)
        if found is None:
            raise FitroomError("not_loaded", f"{name} is not loaded. `fitroom ps` lists what is.")
        return found

    def unload(self, name: str) -> str:
        """Once it has finished its answers. The server goes on listening. Returns its id."""
        elsewhere = self._mirror.server
        if elsewhere:
            return elsewhere.unload(name, self._closing)
        resident = self.resident(name)
        model_id = self.roster.id_of(resident) or name
        with self.roster.drained([resident], Task(self._closing)):
            if self.roster.id_of(resident) == model_id:
                resident.keeper.stop()
        return model_id

    def pin(self, name: str, pinned: bool) -> str:
        elsewhere = self._mirror.server
        if elsewhere:
            return elsewhere.pin(name, pinned, self._closing)
        resident = self.resident(name)
        resident.pinned_ref = launch.model.ref if pinned and (launch := resident.launch) else None
        self.roster.update()
        return self.roster.id_of(resident) or name

    def alerts(self) -> tuple[Alert, ...]:
        return self._loader.alerts()

    def stop(self) -> None:
        """Close the port and unload every model, at once."""
        elsewhere = self._mirror.server
        if elsewhere:
            elsewhere.stop(self._closing)
            self._refresh_mirror()
        else:
            self._stop_ours(ServerKeeper.stop)

    def close(self) -> None:
        self._closing.request()
        self._stop_ours(ServerKeeper.close)
        with self._lock:
            threads = list(self._threads.values())
        for thread in threads:
            thread.join()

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
                    for resident in self.roster.residents:
                        resident.keeper.stop_if_paused()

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
        ours = next((r.launch for r in self.roster.residents if r.keeper.takes_memory), None)
        who = f"{ours.model.name} is running" if ours else "Another Fitroom is serving a model"
        text = (
            f"{who}, and measuring needs its memory. It starts again when the measurement is "
            "complete; until then, chats and connected programs wait."
        )
        if ours:
            return Question("server_running", text, (_PAUSE,))
        return Question("server_running", text, (_PAUSE, _BESIDE), unattended=_BESIDE.key)

    def _replaced(self, by: Launch | None = None) -> list[Resident]:
        """What the user runs gets all the memory that is not pinned. The rest return on request."""
        main, *others = self.roster.residents
        ref = by and by.model.ref
        return [main, *(each for each in others if not each.is_pinned or each.pinned_ref == ref)]

    @contextmanager
    def _replacing(self, launch: Launch, task: Task) -> Iterator[None]:
        main = self.roster.main
        was_open = self.port.is_open
        self._starting.add(task.cancel)
        try:
            with (
                self._loader.suspended(),
                self.roster.drained(replaced := self._replaced(launch), task),
            ):
                for resident in replaced[1:]:
                    resident.keeper.stop()
                main.pinned_ref = main.pinned_ref if main.is_pinned else None
                yield
                main.loaded_at = main.used_at = time.monotonic()
        except BaseException:
            if not was_open and len(self._starting) == 1:  # unless a later run has taken over
                self.port.close()
            raise
        finally:
            self._starting.discard(task.cancel)

    def _stop_ours(self, stop: Callable[[ServerKeeper], None]) -> None:
        for cancel in list(self._starting):
            cancel.request()
        with self._loader.suspended(), self.port.detach():
            for ticket in self.roster.waiting():
                ticket.refuse(Cancelled())
            for resident in self.roster.residents:
                stop(resident.keeper)
            self.port.close()  # a start that was under way may have opened it again

    @contextmanager
    def _as_current(self, request: Request) -> Iterator[None]:
        with self._as_pending(request):
            self.started = request
            yield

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
        self._start_threads()
        try:
            yield lease
        except BaseException:
            if lease:
                lease.close()
            raise

    def _start_threads(self) -> None:
        self._keep_doing("pool", self._yield_memory)
        self._keep_doing("loader", self._loader.keep_loading)

    def _keep_doing(self, name: str, work: Callable[[Task], None]) -> None:
        def until_closed() -> None:
            with suppress(Cancelled):
                work(Task(self._closing))

        with self._lock:
            if name not in self._threads:
                thread = threading.Thread(target=until_closed, name=f"fitroom-{name}", daemon=True)
                self._threads[name] = thread
                thread.start()

    def _follow_others(self, task: Task) -> None:
        while True:
            task.cancel.sleep(_LOOK_FOR_OTHERS_S)
            self._refresh_mirror()

    def _refresh_mirror(self) -> bool:
        elsewhere = self._mirror.refresh(self._closing)
        if elsewhere:
            self.started = self._mirror.request or self.started
        return elsewhere is not None

    def _yield_memory(self, task: Task) -> None:
        """Pause the models for a measurement, in whichever process, and bring them back after."""
        roster = self.roster
        while True:
            task.cancel.sleep(_LOOK_FOR_PAUSE_S)
            roster.is_pausing = self._leases.is_pause_wanted()
            roster.update()
            for resident in roster.residents:
                if roster.is_pausing and not roster.requests(resident):
                    resident.keeper.pause()
                elif resident.keeper.is_paused and not self.is_measuring():
                    with suppress(FitroomError, OSError):  # the state has the diagnosis
                        resident.keeper.resume(self._leases.share("serving", task))
                        resident.used_at = time.monotonic()
