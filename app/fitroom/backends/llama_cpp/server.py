"""A llama-server that we started."""

import time
from pathlib import Path

import requests

from fitroom.backends.llama_cpp.causes import PINNING_FAILED, PORT_TAKEN
from fitroom.backends.llama_cpp.diagnosis import diagnose, failure_of
from fitroom.backends.llama_cpp.log_reader import LogReader
from fitroom.backends.llama_cpp.paths import with_openable_paths
from fitroom.backends.llama_cpp.saved_prompts import SavedPrompts
from fitroom.backends.llama_cpp.server_command import server_command
from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.measurement import DeviceHeld
from fitroom.domain.server import Activity, Endpoint, Launch
from fitroom.domain.task import Progress, Task
from fitroom.engines.interface import ServeOptions
from fitroom.engines.ports import is_free
from fitroom.engines.supervised import SupervisedProcess
from fitroom.engines.watchdog import Watchdog
from fitroom.transfer.http import session

_POLL_S = 0.02
_PROGRESS_S = 0.25
_WIND_DOWN_S = 2  # it notices within a second that a client has gone


class LlamaServer:
    def __init__(self, launch: Launch, serving: ServeOptions, template: Path | None = None) -> None:
        self._launch, self._serving = launch, serving
        gpus = reversed(launch.engine.capabilities.gpus or ())
        self._reader = LogReader({gpu.name: gpu.id for gpu in gpus if gpu.backend == "rpc"})
        self.endpoint = Endpoint(serving.url, serving.api_key, serving.alias)
        self.argv = server_command(launch, serving, template)
        self.notices: tuple[str, ...] = ()
        self._prompts = serving.prompts and SavedPrompts(serving.prompts, launch, self.endpoint)
        self._is_sound = False  # only then is its state worth saving
        self.log = serving.log
        self.log.hide(serving.api_key)
        self._process = SupervisedProcess(
            with_openable_paths(self.argv),
            self.log,
            {"LLAMA_API_KEY": serving.api_key},
            self._reader.read,
        )
        self.pid = self._process.pid
        self._watchdog = Watchdog(self._process, serving.hang_limits)
        self._slots_seen = b""

    def wait_until_ready(self, task: Task) -> None:
        model = self._launch.model
        step, ours, looked_at, loaded = f"Loading {model.name}", False, time.monotonic(), 0
        task.report(Progress(step))
        while True:
            # Another program may answer on this port, so ask only once it is known to be ours.
            ours = ours or self._reader.listening
            look = time.monotonic() - looked_at >= _PROGRESS_S
            is_ready = ours and (look or self._reader.listening) and self._get("/health", task)
            self._require_pinning()
            if is_ready:
                break
            if look:
                looked_at = time.monotonic()
                ours = ours or self._process.listens_on(self._serving.port)
                loaded = max(loaded, self._process.effort().loaded_bytes)
                # Recent builds log no progress, and the last part is making buffers.
                done = min(loaded, 0.95 * model.size_bytes)
                task.report(Progress(step, done, model.size_bytes or None))
            if failure := self._exit() or self._watchdog.check(
                (self.log.count, loaded), busy=True, answers=lambda: True
            ):
                raise failure
            task.cancel.sleep(_POLL_S)
        if self._prompts:
            self._prompts.restore(task)
        self._is_sound = True

    def failure(self, task: Task) -> FitroomError | None:
        failure = (
            self._exit()
            or self._reader.failure
            or self._watchdog.check(
                (self._reader.activity.tokens, self._reader.activity.latest, self._slots_seen),
                busy=self.activity().requests > 0,
                answers=lambda: self._answers(task),
            )
        )
        self._is_sound &= failure is None
        return failure

    def activity(self) -> Activity:
        return self._reader.activity

    def held(self) -> tuple[DeviceHeld, ...]:
        return self._reader.held

    def stop(self) -> None:
        try:
            was_sound, self._is_sound = self._is_sound, False
            if was_sound and self._prompts and self._has_idle_prompt():
                self._prompts.save()
        finally:
            self._process.stop()

    def _has_idle_prompt(self) -> bool:
        deadline = time.monotonic() + _WIND_DOWN_S
        while self.activity().requests and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        activity = self.activity()
        return activity.context_tokens is not None and not activity.requests

    def _require_pinning(self) -> None:
        """It is known before the weights are read, so starting again costs little."""
        launch = self._launch
        is_ours = launch.options.load_mode is None and self._serving.can_step_down
        if is_ours and launch.plan.needs_pinning and self.activity().pinned is False:
            raise failure_of(PINNING_FAILED)

    def _exit(self) -> FitroomError | None:
        if (status := self._process.exit_status()) is None:
            return None
        expert_cache = bool(self._launch.plan.options.moe_cache_mib)
        failure = diagnose(self._process.lines(), status, expert_cache)
        # On Windows the engine can exit before it has written why.
        unexplained = failure.code == "engine_crashed" and status == 1
        if unexplained and not self._reader.listening and not self._port_is_free():
            return failure_of(PORT_TAKEN)
        if failure.fix is Fix.DROP_FLAGS and not self._launch.options.raw_flags:
            failure.fix = Fix.UPDATE_ENGINE  # the flag was one of ours
        return failure

    def _port_is_free(self) -> bool:
        return is_free(self._serving.port, self._serving.host)

    def _answers(self, task: Task) -> bool:
        if self.activity().requests:  # older builds log nothing as they write; it is awake anyway
            self._slots_seen = self._get("/slots", task) or self._slots_seen
        return bool(self._get("/health", task))

    def _get(self, route: str, task: Task) -> bytes | None:
        key = {"Authorization": f"Bearer {self.endpoint.api_key}"}
        timeout_s = self._serving.hang_limits.check_s / 2
        try:
            with session(task.cancel, direct=True) as client:
                reply = client.get(self.endpoint.url + route, headers=key, timeout=timeout_s)
        except requests.RequestException:
            return None
        return reply.content if reply.ok else None
