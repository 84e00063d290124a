"""Decides which model is loaded when, and which request may use it.

Every method runs on the service's event loop, changes some state and returns at once. Slow work
belongs to a model's runner, which reports back through `planned`, `ready`, `stopped` and the other
events. After each event `_advance` does all that has become possible, so there is no lock and
nothing polls.

The invariants, which tests/service/test_scheduler.py checks after every step:

1. A request is granted for the model that it was made for, and only while that model is ready.
   It is granted or refused exactly once, within MAX_WAIT_S.
2. A model is not stopped while it has a granted request, except by `stop_all`.
3. Memory is never promised twice. One plan is made at a time. It sees every model that holds memory
   or has been promised some, and two loads never count on the same model making way.
4. A model that is kept loaded does not sleep, and makes way only for a newer start of itself.
5. A model makes way only for a load that has a plan, and that somebody still waits for.
6. A request waits only for its own model, for the models that must make way for it, for the plan
   that is being made, and for a measurement.
7. No model is loaded during a measurement, and one that asked to be alone finds none in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from fitroom.core import units
from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError, Fix
from fitroom.core.server import Launch

MAX_WAIT_S = 3600
# For this long a model that has failed gives its error again, and is not loaded again.
RETRY_AFTER_S = 15


class Stage(Enum):
    UNLOADED = auto()
    PLANNING = auto()
    MAKING_ROOM = auto()  # It has been promised memory, and waits for others to leave.
    LOADING = auto()  # This includes starting again after a crash.
    READY = auto()
    STOPPING = auto()
    SLEEPING = auto()
    PAUSED = auto()  # It comes back when the measurement ends.


class Runner(Protocol):
    """What the scheduler asks of a model's runner. Each method returns at once."""

    def plan(self, job: "PlanningJob") -> None:
        """Make a plan, and then report `planned` or `planning_failed`."""

    def start(self, launch: Launch) -> None:
        """Start the engine, and then report `ready` or `failed`."""

    def stop(self) -> None:
        """End the engine, and report `stopped` once its memory is free."""


R = TypeVar("R", bound=Runner)


@dataclass(eq=False)
class ScheduledModel(Generic[R]):
    """One model with one set of options. Only the scheduler changes it."""

    key: str
    runner: R
    takes_memory: bool = True
    sleep_s: float = 0  # It sleeps after this long without a request. Zero is never.
    owners: set[object] = field(default_factory=set)  # With none, it is unloaded once it is idle.
    stage: Stage = Stage.UNLOADED
    keep_loaded: bool = False
    launch: Launch | None = None  # What it runs, has been promised, or last ran.
    failure: FitroomError | None = None
    failed_at: float = 0.0
    used_at: float = 0.0
    start_number: int = 0  # The order in which the models were started.
    evicting: list["ScheduledModel[R]"] = field(default_factory=list)
    is_blocked: bool = False  # It needs the memory of a model that is coming or going.
    is_unloading: bool = False
    restart_with: Launch | None = None
    stage_when_stopped: Stage = Stage.UNLOADED

    @property
    def has_engine(self) -> bool:
        return self.stage in (Stage.LOADING, Stage.READY, Stage.STOPPING)

    @property
    def holds_memory(self) -> bool:
        return self.takes_memory and self.has_engine


@dataclass(eq=False)
class QueuedRequest(Generic[R]):
    """A wish to use a model. Once it is granted, the model stays until the request is finished."""

    model: ScheduledModel[R]
    on_decided: Callable[[], object]
    # A granted request that this one continues. It then goes ahead of a swap that waits for both.
    parent: "QueuedRequest[R] | None" = None
    replaces: Sequence[ScheduledModel[R]] = ()  # These leave even if there is room, unless kept.
    supersedes: Sequence[ScheduledModel[R]] = ()  # Older starts of the same model. They all leave.
    is_by_user: bool = False
    deadline: float = 0.0
    is_granted: bool = False
    error: FitroomError | None = None


@dataclass(frozen=True, eq=False)
class Neighbour:
    """Another model that holds memory or has been promised some, as a plan has to see it."""

    key: str
    launch: Launch
    stage: Stage
    must_leave: bool
    may_leave: bool
    evicting: tuple[str, ...]  # The keys of the models whose memory it has been promised.
    restart_with: Launch | None


@dataclass(frozen=True, eq=False)
class PlanningJob:
    key: str
    neighbours: tuple[Neighbour, ...]  # In the order in which they should make way.
    is_by_user: bool
    cancel: Cancel = field(default_factory=Cancel)


@dataclass(eq=False)
class Measurement:
    """A wish to have the computer to oneself."""

    pauses_models: bool
    on_granted: Callable[[], object]
    is_granted: bool = False


class Scheduler(Generic[R]):
    def __init__(self, clock: Callable[[], float], on_change: Callable[[], object]) -> None:
        """`on_change` and the callbacks of requests must not call back into the scheduler."""
        self.models: dict[str, ScheduledModel[R]] = {}
        self.measurements: list[Measurement] = []
        self.starts = 0
        self._clock = clock
        self._on_change = on_change
        self._waiting: list[QueuedRequest[R]] = []  # The oldest comes first.
        self._granted: list[QueuedRequest[R]] = []
        self._jobs: dict[str, PlanningJob] = {}

    # What clients ask for.

    def add(self, model: ScheduledModel[R]) -> None:
        self.models[model.key] = model

    def forget(self, model: ScheduledModel[R]) -> None:
        """Take a model off the map, if it is unloaded and nothing refers to it."""
        if model.stage is Stage.UNLOADED and not self._is_in_demand(model):
            self.models.pop(model.key, None)

    def request(self, request: QueuedRequest[R], owner: object = None) -> None:
        """Queue a request, and load its model if need be. `owner` keeps the model afterwards."""
        model = request.model
        self.add(model)
        if owner is not None:
            model.owners.add(owner)
        request.deadline = self._clock() + MAX_WAIT_S
        self._waiting.append(request)
        has_just_failed = self._clock() - model.failed_at < RETRY_AFTER_S
        if request.parent and request.parent.error:
            self._refuse(request, request.parent.error)
        elif model.failure and has_just_failed and not request.is_by_user:
            self._refuse(request, model.failure)
        self._advance()

    def finish(self, request: QueuedRequest[R]) -> None:
        """End a request, whether it was granted or still waits."""
        if request in self._waiting:
            self._waiting.remove(request)
        if request in self._granted:
            self._granted.remove(request)
            request.model.used_at = self._clock()
        self._advance()

    def release(self, owner: object, models: Sequence[ScheduledModel[R]] | None = None) -> None:
        """Take an owner from these models, or from all of them."""
        for model in self.models.values() if models is None else models:
            model.owners.discard(owner)
        self._advance()

    def hand_over(self, owner: object, new_owner: object) -> None:
        """Let `new_owner` keep every model that `owner` keeps."""
        for model in self.models.values():
            if owner in model.owners:
                model.owners.add(new_owner)

    def unload(self, model: ScheduledModel[R]) -> None:
        """Unload a model once it has finished its answers. A load that is under way is given up."""
        model.keep_loaded = False
        model.failure = None
        model.is_unloading = model.has_engine
        if not self.granted(model):
            self._refuse_waiting(model, Cancelled())
        if model.stage in (Stage.SLEEPING, Stage.PAUSED):
            model.stage = Stage.UNLOADED
        self._advance()

    def keep_loaded(self, model: ScheduledModel[R], wanted: bool) -> None:
        """Pin or unpin a model. A load that counted on its memory is planned again."""
        is_going = model.stage is Stage.STOPPING or model.is_unloading
        if wanted and (is_going or model.stage is Stage.UNLOADED):
            raise FitroomError("not_loaded", "That model has just been unloaded.")
        model.keep_loaded = wanted
        for other in self.models.values():
            if wanted and model in other.evicting:
                self._give_up_load(other)
        self._unblock()
        self._advance()

    def restart(self, model: ScheduledModel[R], launch: Launch) -> None:
        """Start a ready model again with another plan, once it has finished its answers."""
        if model.stage is Stage.READY and not self._must_leave(model):
            model.restart_with = launch
        self._advance()

    def supersede(self, old: ScheduledModel[R], new: ScheduledModel[R]) -> None:
        """Give a newer start of a model the requests, the owners and the pin of the older one."""
        for request in self.waiting(old):
            if request.parent not in self._granted:
                request.model = new
        new.owners |= old.owners
        old.owners.clear()
        if old.keep_loaded:
            old.keep_loaded = False
            self.keep_loaded(new, True)
        self._advance()

    def stop_all(self) -> None:
        """Refuse every request and end every engine, at once."""
        for request in list(self._waiting):
            self._refuse(request, Cancelled())
        for request in self._granted:
            request.error = Cancelled()
        self._granted.clear()
        for model in self.models.values():
            model.owners.clear()
            model.keep_loaded = False
            model.failure = None
            model.is_unloading = model.has_engine
            if model.stage in (Stage.SLEEPING, Stage.PAUSED):
                model.stage = Stage.UNLOADED
        self._advance()

    def measure(self, measurement: Measurement) -> None:
        self.measurements.append(measurement)
        self._advance()

    def end_measurement(self, measurement: Measurement, resume: bool = True) -> None:
        """End a measurement. Without `resume`, the models that it paused stay unloaded."""
        if measurement in self.measurements:
            self.measurements.remove(measurement)
        for model in self.models.values():
            if measurement.is_granted and not resume and model.stage is Stage.PAUSED:
                model.stage = Stage.UNLOADED
                model.keep_loaded = False
        self._advance()

    # What runners and the clock report.

    def planned(self, job: PlanningJob, launch: Launch, evicted_keys: Sequence[str]) -> None:
        """Start the launch, or first have these models make way and then plan again."""
        if self._jobs.get(job.key) is not job:
            return
        del self._jobs[job.key]
        model = self.models[job.key]
        named = [self.models[key] for key in evicted_keys if key in self.models]
        evicted = [each for each in named if each.holds_memory or each.stage is Stage.MAKING_ROOM]
        if not evicted_keys:
            self._start(model, launch)
        elif any(self._is_protected(each, model) for each in evicted):
            self._give_up_load(model)  # It was pinned while the plan was being made.
        elif not all(map(self._is_settled, evicted)):
            model.stage = Stage.UNLOADED
            model.is_blocked = True
        else:
            model.stage = Stage.MAKING_ROOM
            model.launch = launch
            model.evicting = evicted
        self._advance()

    def planning_failed(self, job: PlanningJob, error: FitroomError) -> None:
        if self._jobs.get(job.key) is not job:
            return
        model = self.models[job.key]
        self._give_up_load(model)
        self._refuse_waiting(model, error)
        self._advance()

    def ready(self, model: ScheduledModel[R], launch: Launch) -> None:
        """The engine answers. `launch` is what it really runs, which may be a smaller plan."""
        if model.stage is Stage.LOADING:
            model.stage = Stage.READY
            model.launch = launch
            model.used_at = self._clock()
            self._unblock()
        self._advance()

    def restarting(self, model: ScheduledModel[R]) -> None:
        """The engine has crashed, and its runner is starting it again."""
        if model.stage is Stage.READY:
            model.stage = Stage.LOADING
        self._advance()

    def failed(self, model: ScheduledModel[R], error: FitroomError) -> None:
        """The engine has gone, and its runner has given up."""
        if model.stage is Stage.STOPPING:
            self.stopped(model)
            return
        self._note_gone(model, Stage.UNLOADED)
        model.keep_loaded = False
        if not isinstance(error, Cancelled):
            model.failure = error
            model.failed_at = self._clock()
        self._refuse_waiting(model, error)
        self._advance()

    def stopped(self, model: ScheduledModel[R]) -> None:
        launch = model.restart_with
        stage = Stage.UNLOADED if model.is_unloading else model.stage_when_stopped
        self._note_gone(model, stage)
        if launch and stage is Stage.LOADING and self.measurements:
            model.stage = Stage.PAUSED
            model.launch = launch
        elif launch and stage is Stage.LOADING:
            self._start(model, launch)
        self._advance()

    def tick(self) -> None:
        """Call this when the clock has reached `next_deadline`."""
        self._advance()

    # Questions about the state.

    def waiting(self, model: ScheduledModel[R]) -> list[QueuedRequest[R]]:
        return [request for request in self._waiting if request.model is model]

    def granted(self, model: ScheduledModel[R]) -> list[QueuedRequest[R]]:
        return [request for request in self._granted if request.model is model]

    def is_draining(self, model: ScheduledModel[R]) -> bool:
        """Return whether it stops after its present answers, so that new requests have to wait."""
        return self._must_leave(model) or self._must_pause(model) or bool(model.restart_with)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._granted or self.measurements)

    def next_deadline(self) -> float | None:
        """Return the next time at which something is due without any other event."""
        times = [request.deadline for request in self._waiting]
        for model in self.models.values():
            if self._can_sleep(model):
                times.append(model.used_at + model.sleep_s)
        return min(times, default=None)

    # The steps that follow every event.

    def _advance(self) -> None:
        self._expire_requests()
        self._grant_requests()
        self._drop_unwanted_loads()
        self._stop_models()
        self._grant_measurement()
        self._resume_paused()
        self._start_loads()
        self._on_change()

    def _expire_requests(self) -> None:
        for request in list(self._waiting):
            if request.deadline <= self._clock():
                message = f"The model was not ready within {units.duration(MAX_WAIT_S)}."
                self._refuse(request, FitroomError("unavailable", message, Fix.RETRY))

    def _grant_requests(self) -> None:
        for request in list(self._waiting):
            model = request.model
            continues = request.parent in self._granted
            if model.stage is Stage.READY and (continues or not self.is_draining(model)):
                self._waiting.remove(request)
                self._granted.append(request)
                request.is_granted = True
                request.on_decided()

    def _drop_unwanted_loads(self) -> None:
        """Give up each load that has not begun, if nobody waits for it or a measurement does."""
        dropped = False
        for model in self.models.values():
            is_postponed = model.takes_memory and bool(self.measurements)
            is_unwanted = is_postponed or not self.waiting(model)
            if model.stage in (Stage.PLANNING, Stage.MAKING_ROOM) and is_unwanted:
                self._give_up_load(model)
                dropped = True
            elif model.stage in (Stage.SLEEPING, Stage.PAUSED) and not self._is_in_demand(model):
                model.stage = Stage.UNLOADED
                model.keep_loaded = False
        if dropped:
            self._grant_requests()

    def _stop_models(self) -> None:
        for model in self.models.values():
            if model.stage in (Stage.LOADING, Stage.READY) and not self.granted(model):
                stage = self._reason_to_stop(model)
                if stage:
                    model.stage = Stage.STOPPING
                    model.stage_when_stopped = stage
                    model.runner.stop()

    def _reason_to_stop(self, model: ScheduledModel[R]) -> Stage | None:
        """Return the stage that an idle model should go to, or None if it stays as it is."""
        if not self._is_in_demand(model):
            model.keep_loaded = False
            return Stage.UNLOADED
        if self._must_leave(model):
            return Stage.UNLOADED
        if model.stage is Stage.LOADING:
            return None
        if model.restart_with:
            return Stage.LOADING
        if self._must_pause(model):
            return Stage.PAUSED
        if self._can_sleep(model) and self._clock() >= model.used_at + model.sleep_s:
            return Stage.SLEEPING
        return None

    def _grant_measurement(self) -> None:
        if not self.measurements or self.measurements[0].is_granted:
            return
        measurement = self.measurements[0]
        holders = [model for model in self.models.values() if model.holds_memory]
        if measurement.pauses_models:
            is_quiet = not holders
        else:
            is_quiet = all(model.stage is Stage.READY for model in holders)
        if is_quiet:
            measurement.is_granted = True
            measurement.on_granted()

    def _resume_paused(self) -> None:
        """Start them all with the plans that they had, which fitted together."""
        if self.measurements:
            return
        for model in self.models.values():
            if model.stage is Stage.PAUSED and model.launch:
                self._start(model, model.launch)

    def _start_loads(self) -> None:
        """Take up the models that requests wait for, in the order of their oldest requests."""
        for model in dict.fromkeys(request.model for request in self._waiting):
            has_room = model.stage is Stage.MAKING_ROOM and not model.evicting
            is_at_rest = model.stage in (Stage.UNLOADED, Stage.SLEEPING) and not model.is_blocked
            if not (has_room or is_at_rest):
                continue
            if model.takes_memory and (self.measurements or self._is_planning()):
                continue
            if model.stage is Stage.SLEEPING and model.launch and self._still_has_room(model):
                self._start(model, model.launch)
            else:
                self._plan(model)

    def _plan(self, model: ScheduledModel[R]) -> None:
        others = self._memory_users(model) if model.takes_memory else []
        others.sort(key=self._reluctance_to_leave)
        neighbours = tuple(self._as_neighbour(other, model) for other in others)
        is_by_user = any(request.is_by_user for request in self.waiting(model))
        job = PlanningJob(model.key, neighbours, is_by_user)
        model.stage = Stage.PLANNING
        model.failure = None
        self._jobs[model.key] = job
        model.runner.plan(job)

    def _start(self, model: ScheduledModel[R], launch: Launch) -> None:
        self.starts += 1
        model.start_number = self.starts
        model.stage = Stage.LOADING
        model.launch = launch
        model.runner.start(launch)

    def _give_up_load(self, model: ScheduledModel[R]) -> None:
        job = self._jobs.pop(model.key, None)
        if job:
            job.cancel.request()
        model.stage = Stage.UNLOADED
        model.evicting = []
        self._unblock()

    def _note_gone(self, model: ScheduledModel[R], stage: Stage) -> None:
        model.stage = stage
        model.is_unloading = False
        model.restart_with = None
        for other in self.models.values():
            if model in other.evicting:
                other.evicting.remove(model)
        self._unblock()

    def _unblock(self) -> None:
        for model in self.models.values():
            model.is_blocked = False

    def _refuse(self, request: QueuedRequest[R], error: FitroomError) -> None:
        self._waiting.remove(request)
        request.error = error
        request.on_decided()

    def _refuse_waiting(self, model: ScheduledModel[R], error: FitroomError) -> None:
        for request in self.waiting(model):
            self._refuse(request, error)

    # The rules that those steps use.

    def _is_in_demand(self, model: ScheduledModel[R]) -> bool:
        return bool(model.owners or self.waiting(model) or self.granted(model))

    def _is_evicted(self, model: ScheduledModel[R]) -> bool:
        return any(model in other.evicting for other in self.models.values())

    def _must_leave(self, model: ScheduledModel[R]) -> bool:
        return model.is_unloading or self._is_evicted(model)

    def _must_pause(self, model: ScheduledModel[R]) -> bool:
        return model.takes_memory and bool(self.measurements) and self.measurements[0].pauses_models

    def _can_sleep(self, model: ScheduledModel[R]) -> bool:
        is_idle = model.stage is Stage.READY and not self.granted(model)
        return is_idle and model.sleep_s > 0 and not model.keep_loaded

    def _is_settled(self, model: ScheduledModel[R]) -> bool:
        """Return whether a load may count on its memory, because no other load does."""
        is_running = model.stage in (Stage.READY, Stage.STOPPING)
        return is_running and not model.restart_with and not self._is_evicted(model)

    def _is_protected(self, other: ScheduledModel[R], model: ScheduledModel[R]) -> bool:
        is_superseded = any(other in request.supersedes for request in self.waiting(model))
        return other.keep_loaded and not is_superseded

    def _is_planning(self) -> bool:
        return any(self.models[key].takes_memory for key in self._jobs)

    def _memory_users(self, model: ScheduledModel[R]) -> list[ScheduledModel[R]]:
        others = (other for other in self.models.values() if other is not model)
        return [other for other in others if other.holds_memory or other.stage is Stage.MAKING_ROOM]

    def _still_has_room(self, sleeper: ScheduledModel[R]) -> bool:
        """Return whether its old plan holds, because no other model has come since it started."""
        return all(
            other.has_engine and other.start_number < sleeper.start_number
            for other in self._memory_users(sleeper)
        )

    def _reluctance_to_leave(self, model: ScheduledModel[R]) -> tuple[bool, bool, bool, float]:
        return (
            not self._is_settled(model),
            model.stage is not Stage.STOPPING,
            bool(self.granted(model)),
            model.used_at,
        )

    def _as_neighbour(self, other: ScheduledModel[R], model: ScheduledModel[R]) -> Neighbour:
        assert other.launch is not None
        may_leave = not self._is_protected(other, model)
        is_replaced = any(
            other in request.replaces or other in request.supersedes
            for request in self.waiting(model)
        )
        return Neighbour(
            other.key,
            other.launch,
            other.stage,
            must_leave=may_leave and is_replaced,
            may_leave=may_leave,
            evicting=tuple(evicted.key for evicted in other.evicting),
            restart_with=other.restart_with,
        )
