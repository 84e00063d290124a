"""Keeps one engine answering: starts it, steps down, and starts it again when it crashes.

This is the only place that starts an engine for answers. It blocks, on a thread of the runner's.
"""

import logging
import re
import time
from dataclasses import replace
from typing import NoReturn, Protocol

from fitroom.core.errors import Cancelled, FitroomError, Fix
from fitroom.core.server import Launch
from fitroom.core.task import Task
from fitroom.engines.interface import ServeOptions, StartedEngine
from fitroom.engines.registry import backend_of
from fitroom.launch.recovery import step_down
from fitroom.net.ports import free_port, is_free
from fitroom.storage.workspace import Workspace

_WATCH_S = 0.25
_MAX_CRASHES = 3  # The count starts again after one answer, or after _STEADY_S.
_STEADY_S = 60
_MAX_STEPS_DOWN = 4
_TRANSIENT = (Fix.RETRY, Fix.REPLAN, None)  # A failure with any other remedy would only repeat.
# Any other failure of a first load names its cause, and is reported at once.
_WITHOUT_A_CAUSE = ("engine_killed", "engine_crashed")
_PLACE_IN_ENGINE = re.compile(r"\b(?:ggml|llama|server|mtmd|clip)[a-z-]*\.(?:cpp|cuh?|[chm]):\d+")
_log = logging.getLogger(__name__)


class Observer(Protocol):
    """Hears what becomes of the engine, on the supervisor's thread."""

    def task(self) -> Task:
        """Return a task for the next step. Cancelling it ends the engine."""

    def started(self, launch: Launch, engine: StartedEngine) -> None: ...

    def ready(self, launch: Launch, engine: StartedEngine) -> None: ...

    def watch(self, engine: StartedEngine) -> None:
        """Look at an engine that is ready. This is called a few times a second."""

    def crashed(self) -> None: ...


class Supervisor:
    def __init__(
        self,
        workspace: Workspace,
        serving: ServeOptions,
        observer: Observer,
        back_off_s: float = 0.5,
    ) -> None:
        self.has_been_ready = False
        self._workspace = workspace
        self._serving = serving
        self._observer = observer
        self._back_off_s = back_off_s
        self._engine: StartedEngine | None = None
        self._launch: Launch
        self._crashes = 0

    def run(self, launch: Launch) -> NoReturn:
        """Raise Cancelled or the diagnosis, once the engine has gone and its memory is free."""
        self._launch = launch
        try:
            while True:
                self._prepare_restart(self._run_until_failure())
        finally:
            self._stop_engine()

    def _run_until_failure(self) -> FitroomError:
        try:
            engine = self._bring_up()
        except FitroomError as error:
            self._observer.task().cancel.check()
            if self.has_been_ready or error.code in _WITHOUT_A_CAUSE:
                return error
            raise
        self.has_been_ready = True
        self._observer.ready(self._launch, engine)
        task = self._observer.task()
        ready_at = time.monotonic()
        while True:
            failure = engine.failure(task)
            if failure:
                break
            self._observer.watch(engine)
            task.cancel.sleep(_WATCH_S)
        # Any line of an engine that has been ready may quote a conversation, so none is logged.
        places = dict.fromkeys(_PLACE_IN_ENGINE.findall(failure.detail))
        _log.warning("%s", " ".join((failure.message, *places)))
        if engine.activity().answered or time.monotonic() - ready_at > _STEADY_S:
            self._crashes = 0
        return failure

    def _bring_up(self) -> StartedEngine:
        """Start the engine, and step down for as long as it runs out of memory."""
        steps = 0
        while True:
            try:
                return self._load()
            except FitroomError as failure:
                self._stop_engine()
                if not isinstance(failure, Cancelled):
                    _log.warning("%s\n%s", failure.message, failure.detail)
                if failure.fix not in (Fix.REPLAN, Fix.MTP_OFF) or steps == _MAX_STEPS_DOWN:
                    raise
                if not self._step_down(failure):
                    raise
                steps += 1

    def _load(self) -> StartedEngine:
        task = self._observer.task()
        task.cancel.check()
        if self._serving.port and not is_free(self._serving.port):
            self._serving = replace(self._serving, port=free_port())
        backend = backend_of(self._launch.engine)
        engine = backend.start(self._workspace, self._launch, self._serving, task)
        self._engine = engine
        self._observer.started(self._launch, engine)
        for notice in engine.notices:
            task.tell(notice)
        engine.wait_until_ready(task)
        return engine

    def _prepare_restart(self, failure: FitroomError) -> None:
        self._crashes += 1
        self._observer.crashed()
        self._stop_engine()
        if failure.fix not in _TRANSIENT:
            raise failure
        if self._crashes >= _MAX_CRASHES:
            ending = f"It failed {self._crashes} times in a row, so it stays off."
            raise FitroomError(
                failure.code, f"{failure.message} {ending}", failure.fix, failure.detail
            )
        task = self._observer.task()
        # The pause also lets a driver take back the dead engine's memory before it is counted.
        task.cancel.sleep(self._back_off_s * 4 ** (self._crashes - 1))
        if not self._step_down(failure):
            task.tell(f"{failure.message} Fitroom started it again.")

    def _step_down(self, failure: FitroomError) -> bool:
        task = self._observer.task()
        smaller = step_down(self._workspace, self._launch, failure, task)
        if smaller:
            self._launch, notice = smaller
            task.tell(notice)
        return smaller is not None

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.stop()
            self._engine = None
