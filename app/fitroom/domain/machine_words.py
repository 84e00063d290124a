"""A machine in a few words, the same in the window and on the command line."""

import re

from fitroom.domain import units
from fitroom.domain.machine import Gpu, Machine

_PADDING = re.compile(r"\((R|TM)\)|\b(NVIDIA|GeForce|CPU|Processor|\d+-Core)\b|@.*|\bw(/|ith) .*")


def short_name(name: str) -> str:
    return " ".join(_PADDING.sub("", name).split()) or name


def gpu_facts(gpu: Gpu) -> str:
    facts = [_free(gpu.free_mib, gpu.vram_mib) if gpu.vram_mib else "memory unknown"]
    if gpu.unified:
        facts.append("shared with RAM")
    if gpu.gbps:
        facts.append(f"{gpu.gbps:.0f} GB/s")
    return " · ".join(facts)


def cpu_facts(machine: Machine) -> str:
    cores = f"{machine.cpu.cores} core{'s' * (machine.cpu.cores > 1)}"
    return " · ".join([cores, *machine.cpu.vector[-1:]])


def ram_facts(machine: Machine) -> str:
    free = _free(machine.ram_free_mib, machine.ram_mib)
    return f"{free} · {machine.ram_gbps:.0f} GB/s" if machine.ram_gbps else free


def _free(free_mib: int, total_mib: int) -> str:
    return f"{units.memory(free_mib)} of {units.memory(total_mib)} free"
