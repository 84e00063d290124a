"""Live figures for the gauges. Reading them starts no process."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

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
    return sum(memory.rss for memory in _family_memory(pid)) // MIB or None


def unavailable_mib(pid: int) -> int:
    """Return the part of a process's RAM that the system does not already count as available."""
    total = 0
    for memory in _family_memory(pid):
        total += memory.rss
        if sys.platform == "linux":  # Only Linux counts a mapped file as available.
            total -= memory.shared
    return total // MIB


def _family_memory(pid: int) -> list[Any]:
    """An engine may be a script or a front end, whose children hold the model."""
    found = []
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                found.append(member.memory_info())
    return found


def _reading(gpu: Gpu) -> GpuReading:
    read = nvidia.reading if (gpu.uuid or "").startswith("GPU-") else system.reading
    return read(gpu) or GpuReading(gpu.id, gpu.name, gpu.vram_mib)
