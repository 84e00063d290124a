"""Where every byte of a launch goes, how fast it should run, and why."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """From best to worst."""

    GPU = "gpu"
    SPLIT = "split"
    CPU = "cpu"
    DISK = "disk"
    NO = "no"


@dataclass(frozen=True)
class DeviceUse:
    id: str
    name: str
    weights_mib: int
    used_mib: int  # all that the engine holds on it
    parts_mib: tuple[tuple[str, int], ...] = ()  # what makes up used_mib, in the user's words


@dataclass(frozen=True)
class Plan:
    verdict: Verdict
    context: int
    slots: int
    kv: str
    ubatch: int
    threads: int
    mtp_draft: int
    gpu_layers: int
    n_cpu_moe: int  # layers whose experts are wholly in RAM
    vision: bool
    devices: tuple[DeviceUse, ...]  # GPUs only
    ram_used_mib: int
    ram_parts_mib: tuple[tuple[str, int], ...] = ()
    mtp_p_min: float = 0.0
    moe_cache_mib: int = 0
    load_mode: str = "mmap"
    split_mode: str = "layer"
    missing_mib: int = 0  # how much more memory would keep it off the disk
    decode_tps: float | None = None
    decode_tps_range: tuple[float, float] | None = None
    prefill_tps: float | None = None
    measured: bool = False  # the speeds were measured on this machine with these settings
    approximate: bool = False  # planned without the file's header
    raw_flags: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
