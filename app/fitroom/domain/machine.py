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
    backend: str  # cuda, rocm, sycl, vulkan, metal or rpc
    vram_mib: int
    free_mib: int
    gbps: float | None = None
    unified: bool = False  # its memory is part of the machine's RAM, and counts once
    id: str = ""  # the engine's name for it, such as CUDA0
    uuid: str | None = None  # NVML's, for live readings
    driver: str | None = None
    compute_capability: float | None = None
    # The link at its best, with this card in this slot: an idle card slows and narrows it.
    pcie_generation: int | None = None
    pcie_width: int | None = None  # below the next only if a busy card was seen to have fewer lanes
    pcie_max_width: int | None = None
    rated_gbps: float | None = None  # by its name; above `gbps` when the memory clock is low
    set_aside_mib: int = 0  # of a unified GPU's memory, the part that is outside the RAM

    def taken_from_ram_mib(self, used_mib: int) -> int:
        return max(used_mib - self.set_aside_mib, 0) if self.unified else 0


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
