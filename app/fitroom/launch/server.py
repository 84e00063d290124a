"""Keeps one server running, and is the only writer of its state."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError, Fix, explain
from fitroom.core.feed import Feed
from fitroom.core.measurement import DeviceHeld, Timings
from fitroom.core.server import Activity, Endpoint, Launch, Phase, ServerState
from fitroom.core.task import Answer, Progress, Question, Task, answer_unattended
from fitroom.engines.interface import CURRENT_MODEL, ServeOptions, StartedEngine
from fitroom.engines.registry import backend_of
from fitroom.launch.leases import Lease
from fitroom.launch.public_port import PublicPort
from fitroom.launch.recovery import step_down
from fitroom.launch.server_settings import Overrides, new_key, prompt_folder
from fitroom.net.ports import free_port, is_free
from fitroom.process.log import EngineLog
from fitroom.process.supervised import HangLimits
from fitroom.storage.workspace import Workspace

__all__ = ["Overrides", "ServerKeeper"]

_WATCH_S = 0.25
_MAX_CRASHES = 3  # the count is reset after one answer, or after _STEADY_S
_STEADY_S = 60
_MAX_STEPS_DOWN = 4
_MAX_NOTICES = 6
_TRANSIENT = {Fix.RETRY, Fix.REPLAN, None}  # a failure with any other remedy would only repeat
_log = logging.getLogger(__name__)


class ServerKeeper:
    def __init__(
        self,
        workspace: Workspace,
        hang_limits: HangLimits | None = None,
        back_off_s: float = 0.5,
        port: PublicPort | None = None,
    ) -> None:
        self.state = Feed(ServerState())
        self.timings: Feed[Timings | None] = Feed(None)
        self.log = EngineLog()
        self.port = port  # without one, clients talk to the engine itself
        self.private: Endpoint | None = None  # the engine's own, while it can answer
        self._workspace = workspace
        self._hang_limits = hang_limits or HangLimits()
        self._back_off_s = back_off_s
        self._turn = threading.RLock()  # held to start or stop; in between, the watcher writes
        self._starting: set[Cancel] = set()
        self._watcher: tuple[threading.Thread, Cancel] | None = None
        self._engine: StartedEngine | None = None
        self._overrides = Overrides()
        self._serving: ServeOptions | None = None
        self._lease: Lease | None = None
        self._paused_asleep: ServerState | None = None
        self._mirrored: Activity | None = None  # while the state is another Fitroom's
        self._closed = False

    def start(
        self,
        launch: Launch,
        task: Task,
        overrides: Overrides | None = None,
        lease: Lease | None = None,
        model_id: str | None = None,
    ) -> ServerState:
        """Replace whatever runs. Return once it is ready, or raise the diagnosis.

        The lease is closed when the engine has gone for good. `model_id` is for a model that a
        request named, which leaves the public port as it is.
        """
        self._interrupt_starts()
        with self._starting_for(task):
            self._stop_engine()
            self._overrides = overrides or Overrides()
            self._lease = lease
            self._mirrored = None
            return self._start(launch, task, model_id=model_id)

    def stop(self) -> None:
        self._interrupt_starts()
        with self._turn:
            self._stop_engine()
            self._mirrored = None
            self.state.publish(ServerState())

    def close(self) -> None:
        self._closed = True
        self.stop()

    @property
    def takes_memory(self) -> bool:
        return self._lease is not None

    @property
    def is_paused(self) -> bool:
        return self.state.value.phase is Phase.PAUSED and not self.is_mirror

    @property
    def is_mirror(self) -> bool:
        return self._mirrored is not None

    @property
    def needs_waking(self) -> bool:
        return self.state.value.phase is Phase.SLEEPING and not (self._engine or self.is_mirror)

    def mirror(self, state: ServerState, activity: Activity | None) -> None:
        """Show another Fitroom's server, unless we have one. Without an activity, it has gone."""
        if self._turn.acquire(blocking=False):
            if self.is_mirror or self.state.value.phase is Phase.STOPPED:
                was_mirror = self.is_mirror
                self._mirrored = activity
                if state != self.state.value or was_mirror != self.is_mirror:
                    self.state.publish(state)
            self._turn.release()

    def sleep(self) -> None:
        """Free its memory until `wake`. It keeps its lease, and its address."""
        with self._turn:
            awake = self.state.value
            if awake.phase is Phase.READY:
                self._stop_watcher()
                self._drop_engine()
                self.state.publish(replace(awake, phase=Phase.SLEEPING, pid=None))

    def wake(self, task: Task) -> None:
        with self._starting_for(task):
            if self.needs_waking and (launch := self.state.value.launch):
                self._keep_up(launch, replace(task, tell=self._telling(task)), self._serving)

    def pause(self) -> None:
        """Free its memory, but keep its launch and its port."""
        with self._turn:
            if self._lease:
                self._paused_asleep = self.state.value if self.needs_waking else None
                self._stop_engine()
                if self.state.value.phase is not Phase.FAILED:
                    self.state.publish(ServerState(Phase.PAUSED, self.state.value.launch))

    def resume(self, lease: Lease) -> None:
        """Unless it has been stopped or replaced since the pause."""
        try:
            with self._starting_for(task := Task()):
                state = self.state.value
                if state.phase is Phase.PAUSED and state.launch:
                    self._lease = lease
                    if self._paused_asleep:  # another model may have its memory by now
                        self.state.publish(self._paused_asleep)
                    else:
                        self._start(state.launch, task, self._serving)
        finally:
            if self._lease is not lease:
                lease.close()

    def stop_if_paused(self) -> None:
        if self.state.value.phase not in (Phase.STOPPING, Phase.PAUSED):
            return  # without waiting for a load to end
        with self._turn:
            if self.is_paused:
                self.state.publish(ServerState())

    def activity(self) -> Activity | None:
        engine = self._engine
        return engine.activity() if engine else self._mirrored

    def held(self) -> tuple[DeviceHeld, ...]:
        engine = self._engine
        return engine.held() if engine else ()

    @contextmanager
    def _starting_for(self, task: Task) -> Iterator[None]:
        self._starting.add(task.cancel)
        try:
            with self._turn:
                if self._closed:
                    raise Cancelled
                task.cancel.check()
                yield
        finally:
            self._starting.discard(task.cancel)

    def _interrupt_starts(self) -> None:
        for cancel in list(self._starting):
            cancel.request()

    def _start(
        self,
        launch: Launch,
        task: Task,
        serving: ServeOptions | None = None,
        model_id: str | None = None,
    ) -> ServerState:
        self.timings.publish(None)
        self.state.publish(ServerState(Phase.STARTING, launch))
        return self._keep_up(launch, replace(task, tell=self._telling(task)), serving, model_id)

    def _keep_up(
        self, launch: Launch, task: Task, serving: ServeOptions | None, model_id: str | None = None
    ) -> ServerState:
        try:
            self._serving = serving = serving or self._serve_options(launch, task, model_id)
            self._bring_up(launch, serving, task)
        except BaseException as error:
            self._give_up(error)
            raise
        ready = self.state.value
        cancel = Cancel()
        thread = threading.Thread(
            target=self._watch, args=(serving, cancel), name="fitroom-server", daemon=True
        )
        self._watcher = (thread, cancel)
        thread.start()
        return ready

    def _serve_options(self, launch: Launch, task: Task, model_id: str | None) -> ServeOptions:
        has_own_address = launch.engine.traits.has_own_address
        if self.port and model_id is None:
            if has_own_address:
                self.port.open_for_control()
            else:
                self.port.open(self._overrides, task)
        if has_own_address:
            return ServeOptions(0, "", log=self.log, hang_limits=self._hang_limits)
        return ServeOptions(
            free_port(),
            new_key(),
            alias=model_id or CURRENT_MODEL,
            prompts=prompt_folder(self._workspace, self._overrides),
            log=self.log,
            hang_limits=self._hang_limits,
        )

    def _bring_up(self, launch: Launch, serving: ServeOptions, task: Task) -> None:
        """Start the engine, stepping down while it runs out of memory."""
        for steps_left in reversed(range(_MAX_STEPS_DOWN + 1)):
            try:
                self._load(launch, serving, task)
                return
            except FitroomError as failure:
                self._drop_engine()
                if failure.fix not in (Fix.REPLAN, Fix.MTP_OFF) or not steps_left:
                    raise
                _log.warning("%s\n%s", failure.message, failure.detail)
                smaller = step_down(self._workspace, launch, failure, task)
                if not smaller:
                    raise
                launch = smaller[0]
                task.tell(smaller[1])

    def _load(self, launch: Launch, serving: ServeOptions, task: Task) -> None:
        def report(progress: Progress) -> None:
            self._change(progress=progress)
            task.report(progress)

        loading = replace(task, report=report)
        task.cancel.check()
        if serving.port and not is_free(serving.port):  # it was given away while we did not hold it
            serving = replace(serving, port=free_port())
        self._engine = engine = backend_of(launch.engine).start(
            self._workspace, launch, serving, loading
        )
        self._change(launch=launch, pid=engine.pid, argv=engine.argv)
        for notice in engine.notices:
            task.tell(notice)
        engine.wait_until_ready(loading)
        endpoint = engine.endpoint
        if not launch.engine.traits.has_own_address:
            self.private = endpoint
            endpoint = self.port.in_front_of(endpoint) if self.port else endpoint
        self._change(phase=Phase.READY, endpoint=endpoint, pid=engine.pid, progress=None)

    def _watch(self, serving: ServeOptions, cancel: Cancel) -> None:
        ask = _consent if self._overrides.consent else answer_unattended
        task = Task(cancel, tell=self._telling(Task()), ask=ask)
        crashes = 0
        try:
            while True:
                failure, was_steady = self._wait_for_failure(task)
                crashes = self._restart(failure, 0 if was_steady else crashes, serving, task)
        except Cancelled:
            pass
        except Exception as error:
            self._give_up(error)

    def _wait_for_failure(self, task: Task) -> tuple[FitroomError, bool]:
        engine = self._engine
        since = time.monotonic()
        assert engine is not None
        while not (failure := engine.failure(task)):
            phase = Phase.SLEEPING if engine.activity().sleeping else Phase.READY
            if phase is not self.state.value.phase:
                self._change(phase=phase)
            task.cancel.sleep(_WATCH_S)
        return failure, engine.activity().answered > 0 or time.monotonic() - since > _STEADY_S

    def _restart(
        self, failure: FitroomError, crashes: int, serving: ServeOptions, task: Task
    ) -> int:
        """Bring it back on the same address, and return the number of crashes in a row."""
        while True:
            crashes += 1
            _log.warning("%s\n%s", failure.message, failure.detail)
            progress = Progress("Starting the engine again")
            restarts = self.state.value.restarts + 1
            self.private = None
            self._change(
                phase=Phase.STARTING, endpoint=None, pid=None, progress=progress, restarts=restarts
            )
            self._drop_engine()
            if failure.fix not in _TRANSIENT:
                raise failure
            if crashes >= _MAX_CRASHES:
                message = f"{failure.message} It failed {crashes} times in a row, so it stays off."
                raise FitroomError(failure.code, message, failure.fix, failure.detail)
            # The pause also lets a driver take back the dead engine's memory before it is counted.
            task.cancel.sleep(self._back_off_s * 4 ** (crashes - 1))
            launch = self.state.value.launch
            assert launch is not None
            again = (launch, f"{failure.message} Fitroom started it again.")
            launch, notice = step_down(self._workspace, launch, failure, task) or again
            task.tell(notice)
            try:
                self._bring_up(launch, serving, task)
            except FitroomError as next_failure:
                task.cancel.check()
                failure = next_failure
            else:
                return crashes

    def _give_up(self, error: BaseException) -> None:
        self._drop_engine()
        self._end_lease()
        if isinstance(error, Cancelled) or not isinstance(error, Exception):
            self.state.publish(ServerState())
            return
        failure = explain(error)
        unexpected = None if failure is error else error
        _log.error(
            "The server failed: %s\n%s", failure.message, failure.detail, exc_info=unexpected
        )
        self._change(phase=Phase.FAILED, failure=failure, endpoint=None, pid=None, progress=None)

    def _stop_watcher(self) -> None:
        if self._watcher:
            thread, cancel = self._watcher
            cancel.request()
            thread.join()
            self._watcher = None

    def _stop_engine(self) -> None:
        self._stop_watcher()
        if self._engine:
            self._change(phase=Phase.STOPPING, endpoint=None, progress=None)
            self._drop_engine()
        self._end_lease()

    def _end_lease(self) -> None:
        lease = self._lease
        self._lease = None
        if lease:
            lease.close()

    def _drop_engine(self) -> None:
        self.private = None
        if self._engine:
            self._engine.stop()
            self._engine = None

    def _telling(self, task: Task) -> Callable[[str], None]:
        def tell(notice: str) -> None:
            state = self.state.value
            earlier = tuple(other for other in state.notices if other != notice)
            self._change(notices=(*earlier, notice)[-_MAX_NOTICES:], told=state.told + 1)
            task.tell(notice)

        return tell

    def _change(self, **changes: Any) -> None:
        self.state.publish(replace(self.state.value, **changes))


def _consent(question: Question) -> Answer:
    return Answer(question.choices[0].key)
