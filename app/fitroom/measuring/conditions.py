"""Whether a measurement deserves trust. Only one that does may change later plans."""

from collections.abc import Iterator
from contextlib import contextmanager

from fitroom.domain.task import Task
from fitroom.hardware import other_load
from fitroom.hardware.other_load import GPU_BUSY, ON_BATTERY, PROCESSOR_BUSY, OtherLoad
from fitroom.hardware.scan import scan_hardware


class Conditions:
    def __init__(self, task: Task, load: OtherLoad | None = None, gpu_busy: bool = False) -> None:
        self._task, self._load, self._gpu_busy = task, load, gpu_busy
        self._on_battery = False

    def disturbance(self) -> str:
        """So far, or nothing."""
        if self._load is None:
            return ""
        self._on_battery |= other_load.is_on_battery()
        causes = {ON_BATTERY: self._on_battery, GPU_BUSY: self._gpu_busy}
        causes[PROCESSOR_BUSY] = self._load.is_busy
        return next((cause for cause, applies in causes.items() if applies), "")

    def deserve_trust(self) -> bool:
        """Since it was last asked. If not, the user is told why."""
        if cause := self.disturbance():
            self._task.tell(f"{cause}, so Fitroom will not plan with the speeds that it measured.")
        if self._load:
            self._load.start_afresh()
        return not cause


@contextmanager
def watched_conditions(task: Task) -> Iterator[Conditions]:
    """Enter it before the engine starts."""
    if other_load.is_load_ignored():
        yield Conditions(task)
        return
    gpus = scan_hardware(None).gpus
    was_busy = other_load.is_gpu_busy(gpus)
    with OtherLoad() as load:
        conditions = Conditions(task, load, was_busy and other_load.is_gpu_busy(gpus))
        if cause := conditions.disturbance():
            task.tell(f"{cause}. Speeds that are measured now may be too low.")
        yield conditions
