"""Notices what would spoil a measurement: other programs at work, or a laptop on battery."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from fitroom.core.machine import Gpu
from fitroom.hardware.readings import read_hardware

_SAMPLE_S = 0.3
_BUSY_SHARE = 0.2  # of all the cores; a desktop at rest stays well below it
_LEAST_BUSY_CORES = 0.6
_BUSY_SAMPLES = 1 / 3  # a short burst is no matter, and nor is the end of one of our own processes
_KEPT_SAMPLES = 10  # a very short measurement has too few of its own
_BUSY_GPU_PERCENT = 30
_FADE_S = 2.0  # a card reports its load over as much as the last second
_IDLE_GPU_EVERY_S = 10
IGNORE_LOAD = "FITROOM_IGNORE_LOAD"  # for a computer that is never idle
ON_BATTERY = "This computer is on battery power"
PROCESSOR_BUSY = "Other programs are using the processor"
GPU_BUSY = "Another program is using the graphics card"


def is_load_ignored() -> bool:
    return bool(os.environ.get(IGNORE_LOAD))


def is_on_battery() -> bool:
    with suppress(AttributeError, NotImplementedError, OSError, RuntimeError):
        battery = psutil.sensors_battery()
        return battery is not None and battery.power_plugged is False
    return False


def is_gpu_busy(gpus: Sequence[Gpu]) -> bool:
    """Ask while our engine is idle: the load does not say whose it is, but ours soon fades."""
    deadline = time.monotonic() + _FADE_S
    while _has_load(gpus):
        if time.monotonic() > deadline:
            return True
        time.sleep(_SAMPLE_S)
    return False


class OtherLoad:
    """Samples the processor time of everything but this process and its children."""

    def __init__(self) -> None:
        self._busy: list[bool] = []
        self._stop = threading.Event()
        self._sampled = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fitroom-load", daemon=True)

    def __enter__(self) -> "OtherLoad":
        """It returns after the first sample."""
        self._thread.start()
        self._sampled.wait(10)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    @property
    def is_busy(self) -> bool:
        return sum(self._busy) > len(self._busy) * _BUSY_SAMPLES

    def start_afresh(self) -> None:
        """So that an idle past does not hide load during the next measurement."""
        del self._busy[:-_KEPT_SAMPLES]

    def _watch(self) -> None:
        limit = _busy_cores()
        then = time.monotonic()
        total = _total_seconds()
        ours = _own_seconds()
        while not self._stop.wait(_SAMPLE_S):
            now = time.monotonic()
            new_total = _total_seconds()
            new_ours = _own_seconds()
            own = sum(seconds - ours.get(pid, 0) for pid, seconds in new_ours.items())
            self._busy.append((new_total - total - own) / (now - then) > limit)
            self._sampled.set()
            then = now
            total = new_total
            ours = new_ours


class LoadBesideEngine:
    """Tells whether an engine had the computer to itself. Look a few times a second."""

    def __init__(self, pid: int | None, gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        self._processes: list[psutil.Process] = []
        with suppress(psutil.Error):
            if pid is not None:  # The process may be a script that has started the engine.
                engine = psutil.Process(pid)
                self._processes = [engine, *engine.children(recursive=True)]
        self._limit = _busy_cores()
        self._looked_at = time.monotonic()
        self._others_s = self._others_seconds()
        self._watched_s = 0.0
        self._crowded_s = 0.0
        self._read_gpu_at = self._looked_at + _FADE_S
        self._gpu_busy = False

    def look(self, is_working: bool, has_rival: bool) -> None:
        """Note the time since the last look. With `has_rival`, another model was working too."""
        now = time.monotonic()
        others_s = self._others_seconds()
        elapsed_s = now - self._looked_at
        if is_working:
            self._watched_s += elapsed_s
            if has_rival or others_s - self._others_s > self._limit * elapsed_s:
                self._crowded_s += elapsed_s
        self._looked_at = now
        self._others_s = others_s
        # A card's load does not say whose it is, so it is read only when ours has faded.
        if is_working or has_rival:
            self._read_gpu_at = now + _FADE_S
        elif self._gpus and now >= self._read_gpu_at:
            self._read_gpu_at = now + _IDLE_GPU_EVERY_S
            self._gpu_busy = _has_load(self._gpus)

    def was_undisturbed(self) -> bool:
        """Judge the work since this was last asked."""
        is_crowded = self._crowded_s > self._watched_s * _BUSY_SAMPLES
        self._watched_s = 0.0
        self._crowded_s = 0.0
        return is_load_ignored() or not (is_crowded or self._gpu_busy or is_on_battery())

    def _others_seconds(self) -> float:
        seconds = _total_seconds()
        for process in self._processes:
            with suppress(psutil.Error):
                times = process.cpu_times()
                seconds -= times.user + times.system
        return seconds


def _busy_cores() -> float:
    return max((psutil.cpu_count() or 1) * _BUSY_SHARE, _LEAST_BUSY_CORES)


def _has_load(gpus: Sequence[Gpu]) -> bool:
    return any((gpu.load_percent or 0) > _BUSY_GPU_PERCENT for gpu in read_hardware(gpus).gpus)


def _total_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.system + getattr(times, "nice", 0))


def _own_seconds() -> dict[int, float]:
    seconds = {}
    this = psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds[process.pid] = times.user + times.system
    return seconds
