"""The scheduler, with a fake runner and a clock that the test steps. Nothing here sleeps."""

import random
from dataclasses import dataclass

import pytest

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


class AnyOrderOfEvents:
    """Clients, runners and the clock act in a seeded random order."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.world = World()
        self.scheduler = self.world.scheduler
        self.world.models["c"].sleep_s = 30
        self.world.models["a"].sleep_s = 100
        self.open = {}  # Each unfinished request, with the key of the model that it asked for.
        self.pinned = set()

    def step(self):
        weights = {
            self.request: 12,
            self.run_in_place_of_another: 3,
            self.continue_an_answer: 2,
            self.finish_or_hang_up: 16,
            self.let_a_runner_work: 40,
            self.crash: 2,
            self.pin_or_unpin: 5,
            self.unload: 1,
            self.restart_with_another_plan: 1,
            self.another_client_leaves: 1,
            self.stop: 0.2,
            self.begin_or_end_a_measurement: 5 if self.scheduler.measurements else 1,
            self.time_passes: 3,
        }
        self.chance.choices(list(weights), list(weights.values()))[0]()

    def pick(self, among):
        among = list(among)
        return self.chance.choice(among) if among else None

    def models_where(self, condition):
        return [model for model in self.world.models.values() if condition(model)]

    def request(self):
        key = self.pick(SIZES)
        self.open[self.world.request(key, self.pick([OWNER, OWNER, "another", None]))] = key

    def run_in_place_of_another(self):
        key, other = self.chance.sample(list(SIZES), 2)
        replaced = [self.world.models[other]]
        self.open[self.world.request(key, replaces=replaced, is_by_user=True)] = key

    def continue_an_answer(self):
        parent = self.pick(each for each in self.open if each.is_granted)
        if parent:
            self.open[self.world.request(self.open[parent], parent=parent)] = self.open[parent]

    def finish_or_hang_up(self):
        is_patient = self.chance.random() < 0.9
        request = self.pick(x for x in self.open if self.world.decisions[x] or not is_patient)
        if request:
            del self.open[request]
            self.scheduler.finish(request)

    def let_a_runner_work(self):
        model = self.pick(
            self.models_where(
                lambda x: x.runner.job or x.runner.is_stopping or x.stage is Stage.LOADING
            )
        )
        if model and model.runner.job:
            self.world.finish_planning(model.key)
        elif model and model.runner.is_stopping:
            self.world.end_engine(model.key)
        elif model:
            self.world.finish_loading(model.key)

    def crash(self):
        model = self.pick(self.models_where(lambda x: x.runner.engine))
        if model and self.chance.random() < 0.5:
            self.pinned.discard(model)
            self.world.end_engine(model.key, FitroomError("engine_crashed", "It crashed."))
        elif model:
            self.scheduler.restarting(model)

    def pin_or_unpin(self):
        ready = self.models_where(lambda x: x.stage is Stage.READY and not x.is_unloading)
        model = self.pick(each for each in ready if OWNER in each.owners)
        if model:
            self.pinned ^= {model}
            self.scheduler.keep_loaded(model, model in self.pinned)

    def unload(self):
        model = self.pick(self.world.models.values())
        self.pinned.discard(model)
        self.scheduler.unload(model)

    def restart_with_another_plan(self):
        key = self.pick(SIZES)
        self.scheduler.restart(self.world.models[key], FakeLaunch(SIZES[key]))

    def another_client_leaves(self):
        self.scheduler.release("another")

    def stop(self):
        self.pinned.clear()
        self.scheduler.stop_all()

    def begin_or_end_a_measurement(self):
        if self.scheduler.measurements:
            self.scheduler.end_measurement(self.scheduler.measurements[0])
        else:
            self.world.measure(pauses_models=self.chance.random() < 0.7)

    def time_passes(self):
        self.world.step_clock(self.pick([1, 20, 20, 200, 200, MAX_WAIT_S]))

    def memory_is_never_promised_twice(self):
        engines = (model.runner.engine for model in self.world.models.values())
        assert sum(engine.size for engine in engines if engine) <= MEMORY

    def no_request_is_lost_or_given_to_another_model(self):
        for request, key in self.open.items():
            assert request.model.key == key
            is_waiting = request in self.scheduler.waiting(request.model)
            assert self.world.decisions[request] == (0 if is_waiting else 1)
            assert not is_waiting or request.deadline > self.world.now

    def no_answer_is_cut_off(self):
        for model in self.world.models.values():
            assert not (model.runner.is_stopping and self.scheduler.granted(model))

    def a_pin_always_holds(self):
        for model in self.pinned:
            assert model.keep_loaded
            assert model.stage not in (Stage.UNLOADED, Stage.SLEEPING)
            if model.stage is Stage.STOPPING:
                assert model.stage_when_stopped in (Stage.PAUSED, Stage.LOADING)

    def a_measurement_that_asked_to_be_alone_is(self):
        for measurement in self.scheduler.measurements:
            if measurement.is_granted and measurement.pauses_models:
                assert not self.models_where(lambda x: x.runner.engine and x.takes_memory)

    def come_to_rest(self):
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


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_the_invariants_hold_in_any_order_of_events(first_seed):
    for seed in range(first_seed, first_seed + 100):
        print("Seed", seed)
        events = AnyOrderOfEvents(seed)
        for _ in range(300):
            events.step()
            events.memory_is_never_promised_twice()
            events.no_request_is_lost_or_given_to_another_model()
            events.no_answer_is_cut_off()
            events.a_pin_always_holds()
            events.a_measurement_that_asked_to_be_alone_is()
        events.come_to_rest()
