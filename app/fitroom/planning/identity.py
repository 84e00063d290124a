"""Short, stable names for things that calibration and profiles are filed under."""

import hashlib

from fitroom.core.machine import Machine


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def machine_key(machine: Machine) -> str:
    """The same for as long as the hardware is, whatever is free and whichever engine looks."""
    # Back ends disagree on a card's size by a few hundred MiB, and on whether to list an
    # integrated GPU at all. That one comes with the processor, which is named anyway.
    cards = sorted(
        gpu.name.casefold() for gpu in machine.gpus if not gpu.unified and gpu.backend != "rpc"
    )
    return digest(machine.cpu.name, machine.cpu.cores, round(machine.ram_mib / 2048), cards)
