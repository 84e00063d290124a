"""A computer's processor, RAM and GPUs. The field names are those of a machine file."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fitroom.core import units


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
    driver_cuda: str | None = None  # the newest CUDA toolkit that its driver knows, such as 13.0
    compute_capability: float | None = None
    # These describe the PCIe link at its best in this slot. An idle card slows and narrows it.
    pcie_generation: int | None = None
    pcie_width: int | None = None  # below the maximum where the slot has fewer lanes
    pcie_max_width: int | None = None
    rated_gbps: float | None = None  # looked up by name; above `gbps` when the memory clock is low
    set_aside_mib: int = 0  # of a unified GPU's memory, the part that is outside the RAM

    def taken_from_ram_mib(self, used_mib: int) -> int:
        """Return how much of `used_mib` on this GPU comes out of the machine's RAM."""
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


_PADDING = re.compile(r"\((R|TM)\)|\b(NVIDIA|GeForce|CPU|Processor|\d+-Core)\b|@.*|\bw(/|ith) .*")


def short_name(name: str) -> str:
    """Return a processor's or GPU's name without brand words and other padding."""
    return " ".join(_PADDING.sub("", name).split()) or name


def gpu_label(gpu: Gpu, machine: Machine) -> str:
    """Return the GPU's name, with its engine id if the machine has another of that name."""
    alike = sum(other.name == gpu.name for other in machine.gpus)
    return f"{short_name(gpu.name)} ({gpu.id})" if alike > 1 else short_name(gpu.name)


def gpu_names(gpus: Sequence[Gpu], machine: Machine) -> str:
    """Name the GPUs for use in a sentence, as in “the RTX 4060 and 2 RTX 3090 cards”."""
    by_name: dict[str, list[Gpu]] = defaultdict(list)
    for gpu in gpus:
        by_name[gpu.name].append(gpu)
    *others, last = (_named_together(alike, machine) for alike in by_name.values())
    return f"{', '.join(others)} and {last}" if others else last


def _named_together(alike: Sequence[Gpu], machine: Machine) -> str:
    gpu = alike[0]
    if len(alike) > 1:
        return f"{len(alike)} {short_name(gpu.name)} cards"
    if gpu.backend == "rpc":
        return f"the worker {gpu.name}"
    if gpu.backend == "metal":
        return f"the {gpu_label(gpu, machine)} GPU"
    return f"the {gpu_label(gpu, machine)}"


def gpu_facts(gpu: Gpu) -> str:
    facts = [_free(gpu.free_mib, gpu.vram_mib) if gpu.vram_mib else "memory unknown"]
    if gpu.unified:
        facts.append("shared with RAM")
    if gpu.gbps:
        facts.append(f"{gpu.gbps:.0f} GB/s")
    return " · ".join(facts)


def cpu_facts(machine: Machine) -> str:
    return " · ".join([units.count(machine.cpu.cores, "core"), *machine.cpu.vector[-1:]])


def ram_facts(machine: Machine) -> str:
    free = _free(machine.ram_free_mib, machine.ram_mib)
    return f"{free} · {machine.ram_gbps:.0f} GB/s" if machine.ram_gbps else free


def _free(free_mib: int, total_mib: int) -> str:
    return f"{units.memory(free_mib)} of {units.memory(total_mib)} free"
