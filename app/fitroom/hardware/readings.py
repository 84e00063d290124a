"""Live figures for the gauges. Reading them starts no process."""

from collections.abc import Sequence

import psutil

from fitroom.core.gauges import GpuReading, Readings
from fitroom.core.machine import Gpu
from fitroom.core.units import MIB
from fitroom.hardware import nvidia
from fitroom.hardware.system import system


def read_hardware(gpus: Sequence[Gpu]) -> Readings:
    total, available = system.memory_bytes()
    return Readings(
        ram_mib=total // MIB,
        ram_used_mib=(total - available) // MIB,
        swap_used_mib=swap_used_mib(),
        gpus=tuple(_reading(gpu) for gpu in gpus),
    )


def swap_used_mib() -> int:
    try:
        return psutil.swap_memory().used // MIB
    except (RuntimeError, OSError):  # Windows, with its performance counters off
        return 0


def process_memory_mib(pid: int) -> int | None:
    """Resident memory, with the mapped part of the model that has been read."""
    try:
        return psutil.Process(pid).memory_info().rss // MIB
    except psutil.Error:
        return None


def _reading(gpu: Gpu) -> GpuReading:
    read = nvidia.reading if (gpu.uuid or "").startswith("GPU-") else system.reading
    return read(gpu) or GpuReading(gpu.id, gpu.name, gpu.vram_mib)
