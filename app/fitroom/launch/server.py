"""Keeps one server running, and is the only writer of its state."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from fitroom.backends.registry import backend_of
from fitroom.domain.cancel import Cancel
from fitroom.domain.errors import Cancelled, FitroomError, Fix, explain
from fitroom.domain.feed import Feed
from fitroom.domain.measurement import DeviceHeld, Timings
from fitroom.domain.server import Activity, Launch, Phase, ServerState
from fitroom.domain.task import Answer, Progress, Question, Task, answer_unattended
from fitroom.engines.interface import HangLimits, ServeOptions, StartedEngine, http_url
from fitroom.engines.log import EngineLog
from fitroom.engines.ports import network_addresses
from fitroom.launch.leases import Lease
from fitroom.launch.recovery import step_down
from fitroom.launch.server_port import PortClaim
from fitroom.launch.server_settings import SHARING_WARNING, ServerSettings, api_key
from fitroom.storage.workspace import Workspace

_WATCH_S = 0.25
_MAX_CRASHES = 3  # the count is reset after one answer, or after _STEADY_S
_STEADY_S = 60
_MAX_STEPS_DOWN = 4
_MAX_NOTICES = 6
_TRANSIENT = {Fix.RETRY, Fix.REPLAN, None}  # a failure with any other remedy would only repeat
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overrides:
    """Options for one run, which are not saved."""

    port: int | None = None  # 0 is any free one
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of ServerSettings
    consent: bool = False  # a step-down may change pinned values when nobody is there to ask


class ServerKeeper:
    def __init__(
        self, workspace: Workspace, hang_limits: HangLimits | None = None, back_off_s: float = 0.5
    ) -> None:
        self.state = Feed(ServerState())
        self.timings: Feed[Timings | None] = Feed(None)
        self.log = EngineLog()
        self._workspace = workspace
        self._hang_limits, self._back_off_s = hang_limits or HangLimits(), back_off_s
        self._turn = threading.RLock()  # held to start or stop; in between, the watcher writes
        self._starting: set[Cancel] = set()
        self._watcher: tuple[threading.Thread, Cancel] | None = None
        self._engine: StartedEngine | None = None
        self._overrides = Overrides()
        self._serving: ServeOptions | None = None
        self._lease: Lease | None = None
        self._claim = PortClaim(workspace)
        self._closed = False

    def start(
        self,
        launch: Launch,
        task: Task,
        overrides: Overrides | None = None,
        lease: Lease | None = None,
    ) -> ServerState:
        """Replace whatever runs. Return once it is ready, or raise the diagnosis.

        The lease is closed when the engine has gone for good.
        """
        self._interrupt_starts()
        with self._starting_for(task):
            self._wind_up()
            self._overrides, self._lease = overrides or Overrides(), lease
            return self._start(launch, task)

    def stop(self) -> None:
        self._interrupt_starts()
        with self._turn:
            self._wind_up()
            self.state.publish(ServerState())

    def close(self) -> None:
        self._closed = True
        self.stop()

    @property
    def takes_memory(self) -> bool:
        return self._lease is not None

    def pause(self) -> None:
        """Free its memory, but keep its launch and its port."""
        with self._turn:
            if self._lease:
                self._stop_engine()
                if self.state.value.phase is not Phase.FAILED:
                    self.state.publish(ServerState(Phase.PAUSED, self.state.value.launch))

    def resume(self, lease: Lease) -> None:
        """Unless it has been stopped or replaced since the pause."""
        try:
            with self._starting_for(task := Task()):
                if (state := self.state.value).phase is Phase.PAUSED and state.launch:
                    self._lease = lease
                    self._start(state.launch, task, self._serving)
        finally:
            if self._lease is not lease:
                lease.close()

    def stop_if_paused(self) -> None:
        if self.state.value.phase not in (Phase.STOPPING, Phase.PAUSED):
            return  # without waiting for a load to end
        with self._turn:
            if self.state.value.phase is Phase.PAUSED:
                self._wind_up()
                self.state.publish(ServerState())

    def activity(self) -> Activity | None:
        return engine.activity() if (engine := self._engine) else None

    def held(self) -> tuple[DeviceHeld, ...]:
        return engine.held() if (engine := self._engine) else ()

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
        self, launch: Launch, task: Task, serving: ServeOptions | None = None
    ) -> ServerState:
        self.timings.publish(None)
        self.state.publish(ServerState(Phase.STARTING, launch))
        task = replace(task, tell=self._telling(task))
        try:
            self._serving = serving = serving or self._serve_options(launch, task)
            self._bring_up(launch, serving, task)
        except BaseException as error:
            self._give_up(error)
            raise
        ready, cancel = self.state.value, Cancel()
        thread = threading.Thread(
            target=self._watch, args=(serving, cancel), name="fitroom-server", daemon=True
        )
        self._watcher = (thread, cancel)
        thread.start()
        return ready

    def _serve_options(self, launch: Launch, task: Task) -> ServeOptions:
        if launch.engine.traits.has_own_address:
            return ServeOptions(0, "", log=self.log, hang_limits=self._hang_limits)
        settings = replace(
            self._workspace.settings.read(ServerSettings), **self._overrides.settings
        )
        serving = ServeOptions(
            self._claim.claim(settings, self._overrides.port, task),
            api_key(self._workspace),
            settings.host,
            sleep_seconds=max(settings.sleep_seconds, 0),
            browser_origins=settings.browser_origins,
            log=self.log,
            hang_limits=self._hang_limits,
        )
        if settings.is_shared:
            urls = [http_url(host, serving.port) for host in network_addresses(serving.host)]
            task.tell(
                f"{SHARING_WARNING} Other computers use {' or '.join(urls) or 'its address'}."
            )
        return serving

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
                if not (smaller := step_down(self._workspace, launch, failure, task)):
                    raise
                launch = smaller[0]
                task.tell(smaller[1])

    def _load(self, launch: Launch, serving: ServeOptions, task: Task) -> None:
        def report(progress: Progress) -> None:
            self._change(progress=progress)
            task.report(progress)

        loading = replace(task, report=report)
        task.cancel.check()
        self._engine = engine = backend_of(launch.engine).start(
            self._workspace, launch, serving, loading
        )
        self._change(launch=launch, pid=engine.pid, argv=engine.argv)
        for notice in engine.notices:
            task.tell(notice)
        engine.wait_until_ready(loading)
        self._change(phase=Phase.READY, endpoint=engine.endpoint, pid=engine.pid, progress=None)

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
        engine, since = self._engine, time.monotonic()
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
        self._claim.release()
        if isinstance(error, Cancelled) or not isinstance(error, Exception):
            self.state.publish(ServerState())
            return
        failure = explain(error)
        unexpected = None if failure is error else error
        _log.error(
            "The server failed: %s\n%s", failure.message, failure.detail, exc_info=unexpected
        )
        self._change(phase=Phase.FAILED, failure=failure, endpoint=None, pid=None, progress=None)

    def _wind_up(self) -> None:
        self._stop_engine()
        self._claim.release()

    def _stop_engine(self) -> None:
        if self._watcher:
            thread, cancel = self._watcher
            cancel.request()
            thread.join()
            self._watcher = None
        if self._engine:
            self._change(phase=Phase.STOPPING, endpoint=None, progress=None)
            self._drop_engine()
        self._end_lease()

    def _end_lease(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            lease.close()

    def _drop_engine(self) -> None:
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
