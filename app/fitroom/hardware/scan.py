"""Describes this machine. No GPU is a normal machine, and a part that cannot be read is a note."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fitroom.core.machine import Gpu, Machine
from fitroom.core.units import MIB
from fitroom.hardware import nvidia
from fitroom.hardware.devices import join, numbered
from fitroom.hardware.ratings import sets_memory_aside, shares_ram, with_ratings
from fitroom.hardware.readings import swap_used_mib
from fitroom.hardware.system import system


def scan_hardware(listed: Sequence[Gpu] | None = None) -> Machine:
    """`listed` is an engine's device list, which then decides what can be used."""
    notes = []
    try:
        cards = nvidia.cards()
    except nvidia.Unreadable as cause:
        cards = ()
        notes.append(
            f"The NVIDIA driver could not be read ({cause}). After a driver update, restarting "
            "the computer usually helps."
        )
    gpus = [replace(gpu, unified=shares_ram(gpu)) for gpu in (*cards, *system.gpus())]
    if listed is not None:
        gpus, unseen = join(listed, gpus)
        notes += [
            f"The engine does not see the {gpu.name}, so plans leave it out. "
            "Install a build for it on the Engines page, or with `fitroom engine`."
            for gpu in unseen
            if gpu.backend != "vulkan" or not gpu.unified
        ]
    total_mib, free_mib = (size // MIB for size in system.memory_bytes())
    return Machine(
        cpu=system.cpu(),
        ram_mib=total_mib,
        ram_free_mib=free_mib,
        gpus=numbered([_complete(gpu, total_mib, free_mib) for gpu in gpus]),
        system=system.NAME,
        swap_used_mib=swap_used_mib(),
        notes=tuple(notes),
    )


def _complete(gpu: Gpu, ram_mib: int, ram_free_mib: int) -> Gpu:
    name = re.sub(r" \((RADV|llvmpipe)[^()]*\)$", "", gpu.name)
    aside_mib = max(gpu.set_aside_mib, gpu.vram_mib - ram_mib) if sets_memory_aside(gpu) else 0
    gpu = replace(gpu, name=name, set_aside_mib=aside_mib)
    if gpu.unified:
        # Drivers count shared memory generously, or not at all.
        total = min(gpu.vram_mib or ram_mib, ram_mib + aside_mib)
        free = min(gpu.free_mib if gpu.vram_mib else total, total, ram_free_mib + aside_mib)
        gpu = replace(gpu, vram_mib=total, free_mib=free)
    return with_ratings(gpu)
