"""What decides which build runs on this computer, before any engine can be asked."""

import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from fitroom.domain.machine import Machine

_ARCHITECTURES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Host:
    system: str  # linux, windows or macos
    architecture: str = "x64"  # or arm64
    glibc: tuple[int, int] | None = None
    graphics: Literal["none", "integrated", "card"] = "none"  # Apple silicon counts as a card
    nvidia_driver: int | None = None  # its major version
    compute_capabilities: tuple[float, ...] = ()  # of each NVIDIA card


def describe_host(machine: Machine) -> Host:
    """`machine` is this computer, scanned without an engine."""
    backends = {gpu.backend for gpu in machine.gpus}
    # On Apple silicon Python itself may be running under Rosetta.
    processor = "arm64" if "metal" in backends else platform.machine().lower()
    card = backends & {"cuda", "metal"} or any(not gpu.unified for gpu in machine.gpus)
    nvidia = [gpu for gpu in machine.gpus if gpu.backend == "cuda"]
    drivers = (re.match(r"\d+", gpu.driver or "") for gpu in nvidia)
    return Host(
        machine.system,
        _ARCHITECTURES.get(processor, processor),
        _glibc(),
        "card" if card else "integrated" if machine.gpus else "none",
        next((int(major[0]) for major in drivers if major), None),
        tuple(gpu.compute_capability for gpu in nvidia if gpu.compute_capability),
    )


def _glibc() -> tuple[int, int] | None:
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            if found := re.search(r"(\d+)\.(\d+)", os.confstr("CS_GNU_LIBC_VERSION") or ""):
                return int(found[1]), int(found[2])
    return None
