"""A model that Ollama holds for us, with our plan's settings."""

import itertools
import re
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.measurement import DeviceHeld
from fitroom.core.server import Activity, Endpoint, Launch
from fitroom.core.task import Progress, Task
from fitroom.core.units import MIB
from fitroom.engines.interface import ServeOptions
from fitroom.engines.ollama.api import OllamaApi, OllamaModel
from fitroom.engines.ollama.daemon import Daemon
from fitroom.engines.ollama.plan import OllamaDetail
from fitroom.net.ports import LOOPBACK

# Its OpenAI route takes no options, so they go into a model of our own that lasts for one run.
RUN_NAME = re.compile(r"fitroom:\d+")
_POLL_S = 2.0
_MAX_MISSED_POLLS = 3
_UNLOAD_S = 10


def parameters(launch: Launch) -> dict[str, Any]:
    """Return the plan's settings under Ollama's parameter names."""
    plan = launch.plan
    detail = launch.plan.detail
    assert isinstance(detail, OllamaDetail)
    chosen: dict[str, Any] = {"num_ctx": plan.context}
    if detail.gpu_layers is not None:
        chosen["num_gpu"] = detail.gpu_layers
    optional = {
        "num_thread": plan.options.threads,
        "num_batch": launch.options.ubatch,
        "draft_num_predict": plan.mtp_draft,
    }
    advice = asdict(launch.model.sampling[0][1]) if launch.model.sampling else {}
    return chosen | {name: value for name, value in optional.items() if value} | advice


class OllamaServer:
    def __init__(
        self, launch: Launch, base: str, serving: ServeOptions, locks: Path, cancel: Cancel
    ) -> None:
        self._launch = launch
        self._base = base
        self._serving = serving
        self._loaded: OllamaModel | None = None
        self._polled_at = 0.0
        self._missed = 0
        self._undo = ExitStack()
        program = Path(launch.engine.server[0]) if launch.engine.server else None
        self._daemon = self._undo.enter_context(Daemon(program, cancel, serving.port, serving.log))
        try:
            self._name, self._mark = self._claim_name(locks, cancel)
        except BaseException:
            self.stop()
            raise
        self._quick = OllamaApi(self._daemon.api.url, timeout_s=3)
        process = self._daemon.process
        self.endpoint = Endpoint(self._daemon.api.url, "", self._name, "ollama")
        self.pid = process.pid if process else None
        self.argv = process.argv if process else ()
        self.log = serving.log
        self.notices: tuple[str, ...] = ()
        if serving.host != LOOPBACK:
            self.notices = (
                "Ollama takes no API key, so Fitroom does not share it on the network.",
            )

    def wait_until_ready(self, task: Task) -> None:
        api = self._daemon.api
        settings = parameters(self._launch)
        task.report(Progress(f"Loading {self._launch.model.name} in Ollama"))
        self.log.write(f"Ollama {self._daemon.version} at {api.url}: {self._base} with {settings}")
        self._mark.touch()
        self._undo.callback(self._unload_and_delete)
        try:
            api.create(self._name, {"from": self._base, "parameters": settings}, task.cancel)
            api.load(self._name, task.cancel, self._serving.sleep_seconds or None)
        except FitroomError as error:
            raise self._daemon.ended() or error from None
        self._poll(task.cancel)

    def failure(self, task: Task) -> FitroomError | None:
        ended = self._daemon.ended()
        if ended:
            return ended
        if time.monotonic() - self._polled_at >= _POLL_S or self._missed:
            try:
                self._poll(task.cancel)
            except FitroomError:
                task.cancel.check()
                self._missed += 1
        if self._missed >= _MAX_MISSED_POLLS:
            return FitroomError("unreachable", "Ollama has stopped answering.", Fix.RETRY)
        return None

    def activity(self) -> Activity:
        loaded = self._loaded
        return Activity(sleeping=not loaded, on_gpu=bool(loaded.size_vram) if loaded else None)

    def held(self) -> tuple[DeviceHeld, ...]:
        """Return each GPU's memory: Ollama's one total, divided in the plan's proportions."""
        held_mib = self._loaded.size_vram // MIB if self._loaded else 0
        shares = {device.id: device.used_mib or 1 for device in self._launch.plan.devices}
        shares = shares or {"GPU": 1}
        total = sum(shares.values())
        devices = (DeviceHeld(name, held_mib * share // total) for name, share in shares.items())
        return tuple(devices) if held_mib else ()

    def stop(self) -> None:
        self._undo.close()

    def _poll(self, cancel: Cancel) -> None:
        self._polled_at = time.monotonic()
        loaded = self._quick.loaded(cancel)
        # Weights that were loaded already stay listed under the name that asked first.
        ours = (m for name in (self._name, self._base) for m in loaded if m.name == name)
        self._loaded = next(ours, None)
        self._missed = 0

    def _unload_and_delete(self) -> None:
        cancel = Cancel()
        deadline = time.monotonic() + _UNLOAD_S
        with suppress(FitroomError):
            self._quick.load(self._name, cancel, keep_seconds=0)
            while time.monotonic() < deadline and any(
                model.name == self._name for model in self._quick.loaded(cancel)
            ):
                time.sleep(0.05)
        with suppress(FitroomError):
            self._quick.delete(self._name, cancel)
            self._mark.unlink(missing_ok=True)
        self._loaded = None

    def _claim_name(self, locks: Path, cancel: Cancel) -> tuple[str, Path]:
        """Lock the first free run name. Return it, with the file that marks its model as ours.

        The mark stays until the model is deleted. So a model left by a killed run, which keeps
        its weights on disk, is taken over.
        """
        taken = {model.name for model in self._daemon.api.models(cancel)}
        locks.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            name = f"fitroom:{number}"
            mark = locks / f"ollama-{number}.made"
            if name not in taken or mark.exists():
                with suppress(Timeout):
                    lock = FileLock(mark.with_suffix(".lock"), timeout=0, thread_local=False)
                    self._undo.enter_context(lock)
                    break
        return name, mark
