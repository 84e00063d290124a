"""A vLLM that we started."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress

from fitroom.core.caller import variables
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.core.measurement import DeviceHeld
from fitroom.core.server import Activity, Endpoint, Launch
from fitroom.core.task import Progress, Task
from fitroom.engines.interface import ServeOptions
from fitroom.engines.vllm import reports
from fitroom.engines.vllm.command import with_flags
from fitroom.net.json_api import JsonApi
from fitroom.net.ports import LOOPBACK, http_url
from fitroom.process.supervised import SupervisedProcess, Watchdog

_LOOK_S = 1.0
_SHARDS = re.compile(r"Loading safetensors checkpoint shards: +(\d{1,3})%")
_SHORTEST_RETRY = 4096


class VllmServer:
    def __init__(
        self,
        launch: Launch,
        command: tuple[str, ...],
        serving: ServeOptions,
        hub_env: Mapping[str, str],
    ) -> None:
        self._launch = launch
        self._command = command
        self._serving = serving
        self.endpoint = Endpoint(
            http_url(LOOPBACK, serving.port), serving.api_key, serving.alias, "vllm"
        )
        self._api = JsonApi(self.endpoint.url, "vLLM", timeout_s=2)
        self._environment = {
            **hub_env,
            **_visible_cards(launch),
            "VLLM_API_KEY": serving.api_key,
            "VLLM_NO_USAGE_STATS": "1",
        }
        self.log = serving.log
        for secret in (serving.api_key, hub_env.get("HF_TOKEN", "")):
            self.log.hide(secret)
        self.notices: tuple[str, ...] = ()
        self._activity = Activity()
        self._looked_at = 0.0
        self._loaded_percent: int | None = None
        self._spawn(command)

    def _spawn(self, command: tuple[str, ...]) -> None:
        self.argv = with_flags(
            command,
            *("--host", LOOPBACK, "--port", str(self._serving.port)),
            *("--served-model-name", self._serving.alias, "--disable-uvicorn-access-log"),
        )
        self._process = SupervisedProcess(self.argv, self.log, self._environment, self._read)
        self._watchdog = Watchdog(self._process, self._serving.hang_limits)
        self.pid = self._process.pid

    def wait_until_ready(self, task: Task) -> None:
        try:
            self._wait(task)
        except FitroomError:
            # Its own accounting is better than our estimate, unless the user set the context.
            longest = reports.longest_context(self._process.lines()) or 0
            if self._launch.options.context or longest < _SHORTEST_RETRY or task.cancel.requested:
                raise
            command = list(self._command)
            context = longest // 1024 * 1024
            command[command.index("--max-model-len") + 1] = str(context)
            task.tell(f"vLLM has room for less than was planned, so the context is {context:,}.")
            self._spawn(tuple(command))
            self._wait(task)

    def failure(self, task: Task) -> FitroomError | None:
        failure = self._exit()
        if failure:
            return failure
        if time.monotonic() - self._looked_at >= _LOOK_S:
            self._look(task.cancel)
        return self._watchdog.check(
            self._activity.tokens, self._activity.requests > 0, lambda: self._healthy(task.cancel)
        )

    def activity(self) -> Activity:
        return self._activity

    def held(self) -> tuple[DeviceHeld, ...]:
        """It takes the share that it was given as it starts, and keeps it."""
        return tuple(DeviceHeld(d.id, d.used_mib) for d in self._launch.plan.devices)

    def stop(self) -> None:
        if self._looked_at and self._process.exit_status() is None:
            self._look(Cancel())  # so that its last answer is counted
        self._process.stop()

    def _wait(self, task: Task) -> None:
        step = f"Starting vLLM with {self._launch.model.name}, which can take minutes"
        while not (self._process.listens_on(self._serving.port) and self._healthy(task.cancel)):
            percent = self._loaded_percent
            task.report(Progress(step, percent or 0, None if percent in (None, 100) else 100))
            effort = (self.log.count, self._process.effort())
            failure = self._exit() or self._watchdog.check(effort, True, lambda: True)
            if failure:
                raise failure
            task.cancel.sleep(0.1)
        self._look(task.cancel)

    def _exit(self) -> FitroomError | None:
        status = self._process.exit_status()
        return None if status is None else reports.diagnose(self._process.lines(), status)

    def _healthy(self, cancel: Cancel) -> bool:
        with suppress(FitroomError):
            self._api.fetch("/health", cancel)
            return True
        cancel.check()
        return False

    def _look(self, cancel: Cancel) -> None:
        now = time.monotonic()
        with suppress(FitroomError):
            metrics = self._api.fetch("/metrics", cancel).decode(errors="replace")
            self._activity = reports.read_activity(metrics, self._activity, now - self._looked_at)
        self._looked_at = now

    def _read(self, lines: list[str]) -> None:
        for percent in _SHARDS.findall("\n".join(lines)):
            self._loaded_percent = int(percent)


def _visible_cards(launch: Launch) -> dict[str, str]:
    """vLLM takes the first cards that it sees, which need not be the roomiest."""
    ids = [device.id for device in launch.plan.devices]
    if "CUDA_VISIBLE_DEVICES" in variables() or not all(id.startswith("CUDA") for id in ids):
        return {}
    numbers = ",".join(id.removeprefix("CUDA") for id in ids)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": numbers} if ids else {}
