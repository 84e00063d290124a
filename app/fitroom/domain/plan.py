"""Where every byte of a launch goes, how fast it should run, and why."""

from dataclasses import dataclass
from enum import StrEnum

LONG_PROMPT_TOKENS = 20_000  # about what a coding agent sends first


class Verdict(StrEnum):
    """From best to worst."""

    GPU = "gpu"
    SPLIT = "split"
    CPU = "cpu"
    REMOTE = "remote"  # another computer runs it
    DISK = "disk"
    NO = "no"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def in_memory(self) -> bool:
        return self.rank < Verdict.DISK.rank


_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}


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
    repack: bool = True  # weights in RAM may be rearranged for the processor, in a private copy
    ram_tensors: tuple[str, ...] = ()  # experts in RAM beyond those of the first n_cpu_moe layers
    tensor_split: tuple[float, ...] = ()  # each device's share of the layers, if there are several
    engine_fits: bool = False  # placement is left to the engine, and the figures are a guess
    reserve_mib: int = 0  # kept free on each GPU
    cache_ram_mib: int = 0  # the most that remembered prompts may take
    checkpoints: int = 0  # for each slot
    ram_growth_mib: int = 0  # what those two can add to ram_used_mib during use
    missing_mib: int = 0  # how much more memory would keep it off the disk
    short_of: str = "RAM"  # where it is missing: RAM, or a GPU's name
    decode_tps: float | None = None
    decode_tps_range: tuple[float, float] | None = None
    prefill_tps: float | None = None
    prompt_wait_s: float | None = None  # to read LONG_PROMPT_TOKENS
    measured: bool = False  # the speeds were measured on this machine with these settings
    approximate: bool = False  # planned without the file's header
    raw_flags: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
