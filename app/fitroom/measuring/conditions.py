"""Detects what disturbs a measurement. Only an undisturbed one may change later plans."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fitroom.core.machine import Gpu
from fitroom.core.task import Task
from fitroom.hardware import other_load
from fitroom.hardware.other_load import GPU_BUSY, ON_BATTERY, PROCESSOR_BUSY, OtherLoad
from fitroom.hardware.scan import scan_hardware


class Conditions:
    """Watches for battery power and other load. Use it only while our engine is idle."""

    def __init__(self, task: Task, load: OtherLoad | None = None, gpus: Sequence[Gpu] = ()) -> None:
        self._task = task
        self._load = load
        self._gpus = gpus
        self._on_battery = False
        self._gpu_busy = False

    def check(self) -> None:
        """Note the state of the power supply and the cards. The processor is watched throughout."""
        if self._load:
            self._on_battery |= other_load.is_on_battery()
            self._gpu_busy = self._gpu_busy or other_load.is_gpu_busy(self._gpus)

    def disturbance(self) -> str:
        """Return what has disturbed the measurement so far, or "" if nothing has."""
        if self._load is None:
            return ""
        processor_busy = self._load.is_busy
        self.check()
        causes = {
            ON_BATTERY: self._on_battery,
            GPU_BUSY: self._gpu_busy,
            PROCESSOR_BUSY: processor_busy,
        }
        return next((cause for cause, applies in causes.items() if applies), "")

    def deserve_trust(self) -> bool:
        """Return whether the timings were undisturbed, and tell the user if they were not.

        Each call starts a new period of watching the processor.
        """
        cause = self.disturbance()
        if cause:
            self._task.tell(f"{cause}, so Fitroom will not plan with the speeds that it measured.")
        if self._load:
            self._load.start_afresh()
        return not cause


@contextmanager
def watched_conditions(task: Task) -> Iterator[Conditions]:
    """Watch the conditions during a measurement. Enter this before the engine starts."""
    if other_load.is_load_ignored():
        yield Conditions(task)
        return
    gpus = scan_hardware(None).gpus
    with OtherLoad() as load:
        conditions = Conditions(task, load, gpus)
        cause = conditions.disturbance()
        if cause:
            task.tell(f"{cause}. Speeds that are measured now may be too low.")
        yield conditions
