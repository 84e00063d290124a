"""A computer, as far as running a model goes. The field names are those of a machine file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    name: str
    cores: int  # physical cores; on a hybrid processor, the performance cores
    vector: tuple[str, ...] = ()  # "AVX2", "AVX512", "NEON"…


@dataclass(frozen=True)
class Gpu:
    name: str
    backend: str  # cuda, rocm, vulkan, metal or rpc
    vram_mib: int
    free_mib: int
    gbps: float | None = None
    unified: bool = False  # its memory is part of the machine's RAM, and counts once
    id: str = ""  # the engine's name for it, such as CUDA0
    uuid: str | None = None  # NVML's, for live readings
    driver: str | None = None
    compute_capability: float | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None  # lanes in use
    pcie_max_width: int | None = None
    rated_gbps: float | None = None  # by its name; above `gbps` when the memory clock is low


@dataclass(frozen=True)
class Machine:
    cpu: Cpu
    ram_mib: int
    ram_free_mib: int
    ram_gbps: float | None = None  # on the scale of a rated peak
    gpus: tuple[Gpu, ...] = ()
    system: str = "linux"  # linux, windows or macos
    swap_used_mib: int = 0
    disk_free_mib: int | None = None
    notes: tuple[str, ...] = ()  # what the scan could not see
