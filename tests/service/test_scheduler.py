"""The scheduler, with a fake runner and a clock that the test steps. Nothing here sleeps."""

from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.service.scheduler import (
    MAX_WAIT_S,
    RETRY_AFTER_S,
    Measurement,
    QueuedRequest,
    ScheduledModel,
    Scheduler,
    Stage,
)

MEMORY = 10
SIZES = {"a": 6, "b": 6, "c": 3, "d": 2, "huge": 11, "remote": 0}
OWNER = "a client"


@dataclass(frozen=True)
class FakeLaunch:
    size: int


class FakeRunner:
    """It only notes what it was asked. The test says when each step ends, and how."""

    def __init__(self):
        self.job = None
        self.engine = None  # The launch that holds memory.
        self.is_stopping = False
        self.starts = 0

    def plan(self, job):
        self.job = job

    def start(self, launch):
        assert self.engine is None
        self.engine = launch
        self.starts += 1

    def stop(self):
        assert self.engine and not self.is_stopping
        self.is_stopping = True


def memory_in_use(neighbours, leaving):
    """Return the most that is in use without `leaving`: now, or once promised loads are done."""
    staying = [each for each in neighbours if each not in leaving]
    promised = [each for each in staying if each.stage is Stage.MAKING_ROOM]
    evicted = {key for each in promised for key in each.evicting}
    now = sum(each.launch.size for each in staying if each not in promised)
    later = sum(each.launch.size for each in staying if each.key not in evicted)
    return max(now, later)


class World:
    def __init__(self):
        self.now = 1000.0
        self.scheduler = Scheduler(lambda: self.now, lambda: None)
        self.models = {
            key: ScheduledModel(key, FakeRunner(), takes_memory=size > 0)
            for key, size in SIZES.items()
        }
        self.decisions = {}

    def request(self, key, owner=OWNER, **more):
        request = QueuedRequest(self.models[key], lambda: self._decide(request), **more)
        self.decisions[request] = 0
        self.scheduler.request(request, owner)
        return request

    def _decide(self, request):
        self.decisions[request] += 1
        if request.is_granted:
            runner = request.model.runner
            assert request.model.stage is Stage.READY and runner.engine and not runner.is_stopping

    def finish_planning(self, key):
        runner = self.models[key].runner
        job = runner.job
        runner.job = None
        leaving = [each for each in job.neighbours if each.must_leave]
        movable = [each for each in job.neighbours if each.may_leave and not each.must_leave]
        while memory_in_use(job.neighbours, leaving) + SIZES[key] > MEMORY:
            if not movable:
                self.scheduler.planning_failed(job, FitroomError("does_not_fit", "No room."))
                return
            leaving.append(movable.pop(0))
        self.scheduler.planned(job, FakeLaunch(SIZES[key]), [each.key for each in leaving])

    def finish_loading(self, key):
        self.scheduler.ready(self.models[key], self.models[key].runner.engine)

    def end_engine(self, key, error=None):
        model = self.models[key]
        model.runner.engine = None
        model.runner.is_stopping = False
        self.scheduler.failed(model, error or Cancelled())

    def settle(self):
        """Let every runner finish its work, until none has any."""
        for _ in range(200):
            for key, model in self.models.items():
                if model.runner.job:
                    self.finish_planning(key)
                elif model.runner.is_stopping:
                    self.end_engine(key)
                elif model.stage is Stage.LOADING:
                    self.finish_loading(key)
                else:
                    continue
                break
            else:
                return
        raise AssertionError("the runners never came to rest")

    def load(self, key):
        request = self.request(key)
        self.settle()
        assert request.is_granted
        self.scheduler.finish(request)

    def step_clock(self, seconds):
        self.now += seconds
        deadline = self.scheduler.next_deadline()
        if deadline is not None and deadline <= self.now:
            self.scheduler.tick()

    def measure(self, pauses_models=True):
        measurement = Measurement(pauses_models, lambda: None)
        self.scheduler.measure(measurement)
        return measurement

    def stage(self, key):
        return self.models[key].stage


@pytest.fixture
def world():
    return World()


def test_two_requests_share_one_load(world):
    requests = [world.request("a"), world.request("a")]
    world.settle()
    assert all(request.is_granted for request in requests)
    assert world.models["a"].runner.starts == 1


def test_a_swap_waits_for_an_answer_and_holds_up_no_other_model(world):
    world.load("c")
    answering = world.request("a")
    world.settle()
    world.scheduler.keep_loaded(world.models["c"], True)
    swap = world.request("b")
    world.settle()
    later = world.request("a")
    assert world.request("c").is_granted
    assert world.request("a", parent=answering).is_granted  # It is the same answer's next round.
    assert not (swap.is_granted or later.is_granted)

    for request in world.scheduler.granted(world.models["a"]):
        world.scheduler.finish(request)
    world.settle()
    assert swap.is_granted and not later.is_granted
    world.scheduler.finish(swap)
    world.settle()
    assert later.is_granted and later.model.key == "a"


def test_a_slow_load_does_not_hold_up_one_that_fits_beside_it(world):
    world.request("a")
    world.finish_planning("a")
    small = world.request("c")
    world.finish_planning("c")
    world.finish_loading("c")
    assert small.is_granted and world.stage("a") is Stage.LOADING


def test_nothing_makes_way_for_a_load_that_has_no_plan_or_that_nobody_waits_for(world):
    world.load("a")
    hopeless = world.request("huge")
    world.settle()
    assert hopeless.error.code == "does_not_fit" and world.stage("a") is Stage.READY

    answering = world.request("a")
    hanging_up = world.request("b")
    world.settle()
    world.scheduler.finish(hanging_up)
    world.scheduler.finish(answering)
    world.settle()
    assert (world.stage("a"), world.models["a"].runner.starts) == (Stage.READY, 1)


def test_a_pin_holds_against_the_user_s_run_and_against_a_swap_that_is_waiting(world):
    answering = world.request("a")
    world.settle()
    swap = world.request("b")
    world.settle()
    world.scheduler.keep_loaded(world.models["a"], True)
    world.scheduler.finish(answering)
    run = world.request("c", replaces=[world.models["a"]], is_by_user=True)
    world.settle()
    assert swap.error and run.is_granted and world.stage("a") is Stage.READY


def test_a_failure_is_repeated_for_a_while_but_not_to_the_user(world):
    first = world.request("a")
    world.finish_planning("a")
    world.end_engine("a", FitroomError("damaged", "The file is damaged."))
    assert world.request("a").error is first.error
    world.step_clock(RETRY_AFTER_S)
    again = world.request("a")
    world.finish_planning("a")
    world.end_engine("a", first.error)
    by_user = world.request("a", is_by_user=True)
    world.settle()
    assert again.error and by_user.is_granted


def test_an_idle_model_sleeps_and_wakes_with_its_old_plan(world):
    world.models["a"].sleep_s = 60
    world.load("a")
    world.step_clock(59)
    assert world.stage("a") is Stage.READY
    world.step_clock(1)
    world.settle()
    assert world.stage("a") is Stage.SLEEPING
    world.request("a")
    assert world.stage("a") is Stage.LOADING and world.models["a"].runner.job is None


def test_no_request_waits_for_ever(world):
    world.measure()
    waiting = world.request("a")
    world.step_clock(MAX_WAIT_S)
    assert waiting.error.code == "unavailable"


def test_a_model_that_a_measurement_paused_is_back_before_another_is_planned(world):
    world.load("a")
    measurement = world.measure()
    remote = world.request("remote")
    waiting = world.request("c")
    world.settle()
    assert measurement.is_granted and remote.is_granted and not waiting.is_granted
    world.scheduler.end_measurement(measurement)
    assert [each.key for each in world.models["c"].runner.job.neighbours] == ["a"]


def test_a_model_goes_with_its_last_owner(world):
    world.load("a")
    world.scheduler.finish(world.request("a", owner="another client"))
    world.scheduler.release(OWNER)
    assert world.stage("a") is Stage.READY
    world.scheduler.release("another client")
    assert world.stage("a") is Stage.STOPPING


keys = st.sampled_from(list(SIZES))
picks = st.integers(0, 20)


class AnyOrderOfEvents(RuleBasedStateMachine):
    """Clients, runners and the clock act in any order, and the scheduler's invariants hold."""

    def __init__(self):
        super().__init__()
        self.world = World()
        self.scheduler = self.world.scheduler
        self.world.models["c"].sleep_s = 30
        self.world.models["a"].sleep_s = 100
        self.open = {}  # Each unfinished request, with the key of the model that it asked for.
        self.pinned = set()

    def pick(self, index, among):
        among = list(among)
        return among[index % len(among)] if among else None

    def models_where(self, condition):
        return [model for model in self.world.models.values() if condition(model)]

    @rule(key=keys, owner=st.sampled_from([OWNER, "another", None]))
    def request(self, key, owner):
        self.open[self.world.request(key, owner)] = key

    @rule(key=keys, other=keys)
    def run_in_place_of(self, key, other):
        replaced = [self.world.models[other]] if other != key else []
        self.open[self.world.request(key, replaces=replaced, is_by_user=True)] = key

    @rule(index=picks)
    def continue_an_answer(self, index):
        parent = self.pick(index, (each for each in self.open if each.is_granted))
        if parent:
            self.open[self.world.request(self.open[parent], parent=parent)] = self.open[parent]

    @precondition(lambda self: self.open)
    @rule(index=picks)
    def finish_or_hang_up(self, index):
        request = self.pick(index, self.open)
        del self.open[request]
        self.scheduler.finish(request)

    @rule(index=picks, steps=st.integers(1, 4))
    def let_runners_work(self, index, steps):
        for _ in range(steps):
            busy = self.models_where(
                lambda x: x.runner.job or x.runner.is_stopping or x.stage is Stage.LOADING
            )
            model = self.pick(index, busy)
            if model and model.runner.job:
                self.world.finish_planning(model.key)
            elif model and model.runner.is_stopping:
                self.world.end_engine(model.key)
            elif model:
                self.world.finish_loading(model.key)
            self.memory_is_never_promised_twice()

    @rule(index=picks, for_good=st.booleans())
    def crash(self, index, for_good):
        model = self.pick(index, self.models_where(lambda x: x.runner.engine))
        if model and for_good:
            self.pinned.discard(model)
            self.world.end_engine(model.key, FitroomError("engine_crashed", "It crashed."))
        elif model:
            self.scheduler.restarting(model)

    @rule(index=picks, wanted=st.booleans())
    def pin(self, index, wanted):
        ready = self.models_where(lambda x: x.stage is Stage.READY and not x.is_unloading)
        model = self.pick(index, (each for each in ready if OWNER in each.owners))
        if model:
            self.pinned.discard(model)
            if wanted:
                self.pinned.add(model)
            self.scheduler.keep_loaded(model, wanted)

    @rule(key=keys)
    def unload(self, key):
        self.pinned.discard(self.world.models[key])
        self.scheduler.unload(self.world.models[key])

    @rule(key=keys)
    def restart_with_another_plan(self, key):
        self.scheduler.restart(self.world.models[key], FakeLaunch(SIZES[key]))

    @rule()
    def another_client_leaves(self):
        self.scheduler.release("another")

    @precondition(lambda self: len(self.open) > 5)
    @rule()
    def stop(self):
        self.pinned.clear()
        self.scheduler.stop_all()

    @rule(pauses_models=st.booleans())
    def begin_or_end_a_measurement(self, pauses_models):
        if self.scheduler.measurements:
            self.scheduler.end_measurement(self.scheduler.measurements[0])
        else:
            self.world.measure(pauses_models)

    @rule(seconds=st.sampled_from([1, 20, 200, MAX_WAIT_S]))
    def time_passes(self, seconds):
        self.world.step_clock(seconds)

    @invariant()
    def memory_is_never_promised_twice(self):
        engines = (model.runner.engine for model in self.world.models.values())
        assert sum(engine.size for engine in engines if engine) <= MEMORY

    @invariant()
    def no_request_is_lost_or_given_to_another_model(self):
        for request, key in self.open.items():
            assert request.model.key == key
            is_waiting = request in self.scheduler.waiting(request.model)
            assert self.world.decisions[request] == (0 if is_waiting else 1)
            assert not is_waiting or request.deadline > self.world.now

    @invariant()
    def no_answer_is_cut_off(self):
        for model in self.world.models.values():
            assert not (model.runner.is_stopping and self.scheduler.granted(model))

    @invariant()
    def a_pin_always_holds(self):
        for model in self.pinned:
            assert model.keep_loaded
            assert model.stage not in (Stage.UNLOADED, Stage.SLEEPING)
            if model.stage is Stage.STOPPING:
                assert model.stage_when_stopped in (Stage.PAUSED, Stage.LOADING)

    @invariant()
    def a_measurement_that_asked_to_be_alone_is(self):
        for measurement in self.scheduler.measurements:
            if measurement.is_granted and measurement.pauses_models:
                assert not self.models_where(lambda x: x.runner.engine and x.takes_memory)

    def teardown(self):
        """With no more clients and no more failures, every request is decided without the clock."""
        for measurement in list(self.scheduler.measurements):
            self.scheduler.end_measurement(measurement)
        for _ in range(len(self.open) + 1):
            self.world.settle()
            self.memory_is_never_promised_twice()
            for request in [each for each in self.open if self.world.decisions[each]]:
                del self.open[request]
                self.scheduler.finish(request)
        assert not self.open


TestAnyOrderOfEvents = AnyOrderOfEvents.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=150, stateful_step_count=60)
