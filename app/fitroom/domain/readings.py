"""The hardware at one moment. None is a figure that the system does not offer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuReading:
    id: str
    name: str
    total_mib: int
    used_mib: int | None = None  # by every program
    load_percent: int | None = None
    celsius: int | None = None
    watts: float | None = None
    throttled: bool = False


@dataclass(frozen=True)
class Readings:
    ram_mib: int
    ram_used_mib: int
    swap_used_mib: int
    gpus: tuple[GpuReading, ...] = ()
