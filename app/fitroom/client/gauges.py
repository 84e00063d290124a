"""Samples the hardware and the server. It starts no process, and sends the server nothing."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from fitroom.core.feed import Feed
from fitroom.core.gauges import Alert, GaugeState, Readings, Sample
from fitroom.core.machine import Gpu
from fitroom.core.measurement import Timings
from fitroom.core.server import Activity, Launch, Phase, ServerState
from fitroom.launch.server import ServerKeeper
from fitroom.service.alerts import Symptoms, alerts

HISTORY_S = 300
_BUSY_S = 1.0
_IDLE_S = 2.0
_SOONEST_S = 0.2
_FRESH_S = 1.5  # how long the chat's own figures outrank the engine's log, which is coarser
_JUDGED_TOKENS = 32  # a shorter answer says little about speed
_RECENT_SAMPLES = 30
_SERVING = (Phase.READY, Phase.SLEEPING)


class _Run:
    """What has been seen of one start of the engine."""

    def __init__(self, identity: object = None, swap_mib: int = 0) -> None:
        self.identity = identity
        self.swap_mib = swap_mib
        self.answered = 0
        self.shown = Timings()
        self.acceptance: float | None = None
        self.speeds: deque[float] = deque(maxlen=3)
        self.dismissed: set[str] = set()  # the codes of warnings


class Gauges:
    def __init__(
        self, server: ServerKeeper, pool_alerts: Callable[[], tuple[Alert, ...]] = tuple
    ) -> None:
        self.state = Feed(GaugeState())
        self._server = server
        self._pool_alerts = pool_alerts
        self._cards: tuple[Gpu, ...] | None = None  # those that can be seen without an engine
        self._gpus: tuple[Gpu, ...] | None = None  # those of the latest plan
        self._run = _Run()
        self._chat: tuple[Timings | None, float] = (None, 0.0)
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="fitroom-gauges", daemon=True)
        self._subscriptions = ExitStack()
        self._start_once = threading.Lock()

    def start(self) -> None:
        if self._start_once.acquire(blocking=False) and not self._closing.is_set():
            self._subscriptions.callback(self._server.timings.subscribe(self._hear_chat))
            self._subscriptions.callback(self._server.state.subscribe(lambda _: self._wake.set()))
            self._thread.start()

    def show_gpus(self, gpus: tuple[Gpu, ...]) -> None:
        """Watch these from now on: a scan with an engine sees more than NVML does."""
        self._gpus = gpus
        self._wake.set()

    def dismiss(self, alert: Alert) -> None:
        """Leave this warning out until the engine starts again."""
        self._run.dismissed.add(alert.code)
        self._wake.set()

    def close(self) -> None:
        self._subscriptions.close()
        self._closing.set()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(5)  # a driver that hangs must not keep the app from closing

    def _hear_chat(self, timings: Timings | None) -> None:
        self._chat = (timings, time.monotonic())
        self._wake.set()

    def _loop(self) -> None:
        while not self._closing.is_set():
            self._wake.clear()
            try:
                self.state.publish(self._sample())
            except Exception:
                logging.getLogger(__name__).exception("The gauges could not be read")
                self._closing.wait(30)
            self._closing.wait(_SOONEST_S)
            self._wake.wait((_BUSY_S if self.state.value.busy else _IDLE_S) - _SOONEST_S)

    def _sample(self) -> GaugeState:
        server = self._server.state.value
        now = time.monotonic()
        readings, sources = self._read_hardware(server)
        launch = server.launch if server.phase in _SERVING else None
        activity = self._server.activity() or Activity()
        if self._run.identity != (identity := (server.pid, id(launch))):
            self._run = _Run(identity, readings.swap_used_mib)
        work = self._follow(activity, now) if launch else None
        run = self._run
        sample = Sample(now, readings, context_tokens=activity.context_tokens)
        if work is not None:
            sample = replace(
                sample,
                decode_tps=work.decode_tps,
                prefill_tps=work.prefill_tps,
                acceptance=work.acceptance,
            )
        return GaugeState(
            readings,
            sources,
            run.shown.decode_tps,
            run.shown.prefill_tps,
            run.acceptance,
            activity.context_tokens,
            work is not None,
            self._history_with(sample),
            self._alerts(launch, activity, readings) if launch else (),
        )

    def _follow(self, activity: Activity, now: float) -> Timings | None:
        """Take in the figures of the work since the last time, if there was any."""
        run = self._run
        (chat, heard_at) = self._chat
        chatting = chat is not None and now - heard_at < _FRESH_S
        finished = activity.answered > run.answered
        run.answered = activity.answered
        if not (chatting or finished or activity.requests):
            return None
        latest = chat if chat and chatting else activity.latest
        run.shown = replace(
            latest,
            decode_tps=latest.decode_tps or run.shown.decode_tps,
            prefill_tps=latest.prefill_tps or run.shown.prefill_tps,
        )
        if latest.acceptance is not None:
            run.acceptance = latest.acceptance
        if latest.decode_tps and latest.tokens >= _JUDGED_TOKENS and not activity.shared:
            run.speeds.append(latest.decode_tps)
        return latest

    def _history_with(self, sample: Sample) -> tuple[Sample, ...]:
        kept = [old for old in self.state.value.history if sample.at_s - old.at_s <= HISTORY_S]
        if len(kept) > 1 and sample.at_s - kept[-2].at_s < _BUSY_S and sample.decode_tps:
            kept.pop()  # a chat wakes us often; about one sample a second is enough
        return (*kept, sample)

    def _read_hardware(self, server: ServerState) -> tuple[Readings, tuple[tuple[str, str], ...]]:
        from fitroom.hardware.readings import read_hardware
        from fitroom.hardware.scan import scan_hardware

        if self._cards is None:
            self._cards = scan_hardware().gpus
        launch = server.launch
        planned = {d.id: d.used_mib for d in launch.plan.devices} if launch else {}
        if launch and launch.machine.gpus:
            gpus = launch.machine.gpus
            self._gpus = tuple(g for g in gpus if g.id in planned or not g.unified) or gpus
        readings = read_hardware(self._gpus or self._cards)
        held = {device.id: device.used_mib for device in self._server.held()}
        shown = []
        sources = []
        for gpu in readings.gpus:
            if gpu.used_mib is None and server.phase is Phase.READY and gpu.id in held | planned:
                sources.append((gpu.id, "engine" if gpu.id in held else "planned"))
                gpu = replace(gpu, used_mib=(planned | held)[gpu.id])
            shown.append(gpu)
        return replace(readings, gpus=tuple(shown)), tuple(sources)

    def _alerts(self, launch: Launch, activity: Activity, readings: Readings) -> tuple[Alert, ...]:
        unlisted = self._cards if launch.engine.capabilities.gpus == () else None
        recent = self.state.value.history[-_RECENT_SAMPLES:]
        symptoms = Symptoms(
            launch,
            activity,
            max(self._run.speeds, default=None),
            readings.swap_used_mib - self._run.swap_mib,
            any(s.decode_tps and gpu.throttled for s in recent for gpu in s.readings.gpus),
            unlisted[0].name if unlisted else None,
        )
        found = (*alerts(symptoms), *self._pool_alerts())
        return tuple(alert for alert in found if alert.code not in self._run.dismissed)
