"""Loads and wakes the models that requests wait for, one at a time, and puts idle ones to sleep."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from fitroom.core.errors import Cancelled, FitroomError, explain_and_log
from fitroom.core.gauges import Alert
from fitroom.core.machine import Machine
from fitroom.core.plan import Plan
from fitroom.core.server import Launch, Phase
from fitroom.core.task import Progress, Task
from fitroom.engines.snapshot import Snapshot
from fitroom.launch.leases import Leases
from fitroom.launch.making_room import is_helper, machine_after, no_room, who_must_leave
from fitroom.launch.prepare import Fetched, plan_fetched, require_fit
from fitroom.launch.public_port import PublicPort
from fitroom.launch.request import Request
from fitroom.launch.resolve import plan_launch, resolve
from fitroom.launch.roster import Resident, Roster, Ticket
from fitroom.launch.server import ServerKeeper
from fitroom.service.model_names import ModelNames, NamedModel
from fitroom.storage.workspace import Workspace

_LOOK_S = 0.5
_RETRY_AFTER_S = 15  # until then a model that failed to load gives its error again
_THRASH_SWAPS = 4
_THRASH_S = 600
_log = logging.getLogger(__name__)


class Loader:
    def __init__(
        self,
        workspace: Workspace,
        roster: Roster,
        names: ModelNames,
        port: PublicPort,
        as_current: Callable[[Request], AbstractContextManager[None]],
    ) -> None:
        """`as_current` surrounds a load that replaces the current model."""
        self._workspace = workspace
        self._roster = roster
        self._names = names
        self._port = port
        self._as_current = as_current
        self._leases = Leases(workspace.locks)
        self._turn = threading.Lock()
        self._task = Task()
        self._suspensions: list[object] = []
        self._failed: dict[str, tuple[float, FitroomError]] = {}
        self._swaps: deque[tuple[float, str]] = deque(maxlen=_THRASH_SWAPS)

    def keep_loading(self, closing: Task) -> None:
        while not closing.cancel.requested:
            self._roster.has_work.wait(_LOOK_S)
            self._roster.has_work.clear()
            with self._turn:
                self._task = task = Task(tell=_log.info)
                if not (self._suspensions or self._roster.is_pausing or self._is_one_returning()):
                    self._serve_first(task)
                    self._put_idle_to_sleep()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The user's word comes first. Requests that wait are taken up again afterwards."""
        mark = object()
        self._suspensions.append(mark)
        try:
            self._task.cancel.request()
            with self._turn:
                self._failed.clear()
            yield
        finally:
            self._suspensions.remove(mark)
            self._roster.has_work.set()

    def alerts(self) -> tuple[Alert, ...]:
        recent = [name for at, name in tuple(self._swaps) if time.monotonic() - at < _THRASH_S]
        if len(recent) < _THRASH_SWAPS or len(set(recent)) == len(recent):
            return ()
        text = (
            f"Programs keep asking in turn for {' and '.join(sorted(set(recent)))}, which do not "
            "fit together, so their requests wait for loads. Give them one model, or pin one."
        )
        return (Alert("thrashing", text),)

    def _is_one_returning(self) -> bool:
        """From a measurement or a crash. Its memory looks free until it has."""
        phases = (each.keeper.state.value.phase for each in self._roster.residents if each.launch)
        return any(phase in (Phase.PAUSED, Phase.STARTING) for phase in phases)

    def _serve_first(self, task: Task) -> None:
        ticket = next(filter(self._needs_load, self._roster.waiting()), None)
        if ticket is None:
            return
        model_id = ticket.model_id
        try:
            named = self._named(ticket)
            model_id = named.id
            failed_at, failure = self._failed.get(model_id, (0, None))
            if self._roster.find(model_id) and not self._roster.find(ticket.model_id):
                ticket.model_id = model_id  # an embedding model, which answers only to its own name
                self._roster.has_work.set()
            elif failure and time.monotonic() - failed_at < _RETRY_AFTER_S:
                ticket.refuse(failure)
            else:
                self._bring(named, ticket, task)
        except Exception as error:
            if not (isinstance(error, Cancelled) and (self._suspensions or ticket.granted.done())):
                self._refuse(ticket, model_id, explain_and_log(error, "Loading a model"))
        self._roster.update()

    def _needs_load(self, ticket: Ticket) -> bool:
        """Otherwise it is starting, restarting or paused, and will be granted by itself."""
        resident = self._roster.find(ticket.model_id)
        if resident is None or (launch := resident.launch) is None:
            return True
        return resident.keeper.needs_waking or launch.engine.traits.has_own_address

    def _named(self, ticket: Ticket) -> NamedModel:
        resident = self._roster.find(ticket.model_id)
        if resident and (launch := resident.launch) and launch.engine.traits.has_own_address:
            raise _elsewhere(launch)
        model_id = self._roster.id_of(resident) if resident else ticket.model_id
        if model_id is None:
            return self._names.default()
        named = self._names.get(model_id)
        if named:
            return named
        raise FitroomError("model_not_found", f"{model_id} is no longer on this computer.")

    def _refuse(self, ticket: Ticket, model_id: str | None, failure: FitroomError) -> None:
        if model_id and failure.code not in ("pinned", "cancelled", "own_address"):
            self._failed[model_id] = time.monotonic(), failure
        for other in self._roster.waiting():
            if other.model_id == ticket.model_id:
                other.refuse(failure)

    def _bring(self, named: NamedModel, ticket: Ticket, task: Task) -> None:
        def check_still_wanted(progress: Progress) -> None:
            if ticket.granted.done():  # its client has hung up, so nothing need make way
                raise Cancelled

        roster = self._roster
        asleep = self._roster.find(named.id)
        others = [each for each in roster.residents if each.holds_memory]
        if asleep and all(other.loaded_at < asleep.loaded_at for other in others):
            asleep.keeper.wake(task)  # nothing has come since, so its plan still holds
            asleep.loaded_at = asleep.used_at = time.monotonic()
            return
        fetched = self._names.fetched(named)
        with ExitStack() as stack:
            lease = self._leases.share("serving", task)
            unused = stack.enter_context(ExitStack())
            unused.callback(lease.close)
            leaving = self._leaving_for(fetched, task)
            place = asleep or self._place_for(named, leaving, as_default=ticket.model_id is None)
            stack.enter_context(
                roster.drained([*leaving, place], Task(task.cancel, check_still_wanted))
            )
            is_main = place is roster.main
            stack.enter_context(self._as_current(fetched.request) if is_main else nullcontext())
            if leaving:
                self._swaps.append((time.monotonic(), named.id))
            for resident in leaving:
                resident.keeper.stop()
            launch = plan_fetched(
                self._workspace, fetched, task, lambda m: machine_after(m, (), roster.residents)
            )
            place.pinned_ref = place.pinned_ref if asleep else None
            place.keeper.start(launch, task, self._port.overrides, lease, named.id)
            unused.pop_all()
            place.loaded_at = place.used_at = time.monotonic()
            if is_main:
                self._names.current_id = named.id

    def _leaving_for(self, fetched: Fetched, task: Task) -> list[Resident]:
        """It raises, before anything is unloaded, where the model could not run anyway."""
        roster = self._roster
        awake = [each for each in roster.residents if each.holds_memory]
        movable = [each for each in awake if not each.is_pinned]
        movable.sort(key=lambda each: (roster.requests(each) > 0, each.used_at))
        seen = []

        def freed(machine: Machine) -> Machine:
            seen.append(machine)
            return machine_after(machine, movable, awake)

        snapshot = Snapshot(self._workspace, freed, usual_engine=fetched.usual_engine)
        alone = plan_launch(resolve(snapshot, fetched.request, task, fetched.model))
        if not alone.engine.installed:
            message = "No engine is installed yet. Install one with `fitroom engine install`."
            raise FitroomError("no_engine", message)
        if alone.engine.traits.has_own_address:
            raise _elsewhere(alone)
        pinned = [roster.id_of(each) or "" for each in awake if each.is_pinned]
        if pinned and not alone.plan.verdict.in_memory:
            raise no_room(alone.model.name, pinned)
        require_fit(alone)
        now = next((m for m in seen if _cards(m) == _cards(alone.machine)), alone.machine)

        def plan_without(leaving: Sequence[Resident]) -> Plan:
            return plan_launch(replace(alone, machine=machine_after(now, leaving, awake))).plan

        loaded = [launch for each in awake if (launch := each.launch)]
        return who_must_leave(movable, plan_without, is_helper(alone, loaded))

    def _place_for(self, named: NamedModel, leaving: list[Resident], as_default: bool) -> Resident:
        """A chat model becomes the current one, if that has gone or is going."""
        main, *others = self._roster.residents
        if (as_default or not named.embeds) and (main.launch is None or main in leaving):
            return main
        spare = next((each for each in others if each.launch is None), None)
        if spare:
            return spare
        return self._roster.add(ServerKeeper(self._workspace, port=self._port))

    def _put_idle_to_sleep(self) -> None:
        idle_s = self._port.settings.sleep_seconds
        for resident in self._roster.residents if idle_s > 0 else ():
            keeper = resident.keeper
            is_awake = keeper.private and keeper.state.value.phase is Phase.READY
            if is_awake and not resident.is_pinned and time.monotonic() - resident.used_at > idle_s:
                with self._roster.holding([resident]):
                    if not self._roster.requests(resident):
                        keeper.sleep()


def _cards(machine: Machine) -> list[str]:
    return [gpu.id for gpu in machine.gpus]


def _elsewhere(launch: Launch) -> FitroomError:
    message = (
        f"{launch.model.name} runs on an engine with an address of its own. Connect to that, as "
        "Server → Connect shows, or name another model from /v1/models."
    )
    return FitroomError("own_address", message)
