"""Describes this computer, and chooses the files of a release that suit it, best first."""

import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from fitroom.core.machine import Machine

BACKENDS = {  # in order of preference
    "cuda": "CUDA",
    "rocm": "ROCm",
    "sycl": "SYCL",
    "vulkan": "Vulkan",
    "metal": "Metal",
    "cpu": "CPU",
}
_SYSTEMS = {"win": "windows", "ubuntu": "linux", "macos": "macos"}
_ARCHITECTURES = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}
# Toolkit versions drift from release to release, so they are read and never assumed.
_NAME = re.compile(
    r"llama-(?P<tag>b\d+)-bin-(?P<suffix>(?P<system>win|ubuntu|macos)"
    r"(?:-(?P<backend>cpu|vulkan|cuda|rocm|sycl))?(?:-(?P<toolkit>\d+(?:\.\d+)*))?"
    r"(?:-(?P<precision>fp16|fp32))?-(?P<architecture>x64|arm64))\.(?:zip|tar\.gz)"
)
_NEWER_GLIBC = (2, 38)
_CUDA_DRIVERS = {12: 525, 13: 580}
_CUDA_OLDEST_CARDS = {12: 5.0, 13: 7.5}  # compute capability
# For Turing, the A100 and the H100, builds carry only code that the driver must compile first.
_COMPILED_BY_DRIVER = (7.5, 8.0, 9.0)
_BLACKWELL = 10.0
_CUDA_FOR_BLACKWELL = (12, 8)


@dataclass(frozen=True)
class Host:
    system: str  # linux, windows or macos
    architecture: str = "x64"  # or arm64
    glibc: tuple[int, int] | None = None
    graphics: Literal["none", "integrated", "card"] = "none"  # Apple silicon counts as a card
    nvidia_driver: int | None = None  # its major version
    compute_capabilities: tuple[float, ...] = ()  # of each NVIDIA card
    driver_cuda: tuple[int, ...] = ()  # the newest toolkit that the driver knows


def describe_host(machine: Machine) -> Host:
    """Return what decides which builds can run. `machine` is this computer, without an engine."""
    backends = {gpu.backend for gpu in machine.gpus}
    # On Apple silicon Python itself may be running under Rosetta.
    processor = "arm64" if "metal" in backends else platform.machine().lower()
    card = backends & {"cuda", "metal"} or any(not gpu.unified for gpu in machine.gpus)
    nvidia = [gpu for gpu in machine.gpus if gpu.backend == "cuda"]
    drivers = (re.match(r"\d+", gpu.driver or "") for gpu in nvidia)
    driver_cuda = next((gpu.driver_cuda for gpu in nvidia if gpu.driver_cuda), "")
    graphics: Literal["none", "integrated", "card"]
    if card:
        graphics = "card"
    elif machine.gpus:
        graphics = "integrated"
    else:
        graphics = "none"
    return Host(
        machine.system,
        _ARCHITECTURES.get(processor, processor),
        _glibc(),
        graphics,
        next((int(major[0]) for major in drivers if major), None),
        tuple(gpu.compute_capability for gpu in nvidia if gpu.compute_capability),
        tuple(int(part) for part in re.findall(r"\d+", driver_cuda)),
    )


def _glibc() -> tuple[int, int] | None:
    if sys.platform == "linux":
        with suppress(OSError, ValueError):
            found = re.search(r"(\d+)\.(\d+)", os.confstr("CS_GNU_LIBC_VERSION") or "")
            if found:
                return int(found[1]), int(found[2])
    return None


@dataclass(frozen=True)
class Package:
    """One build in a release."""

    file: str
    tag: str
    system: str
    architecture: str
    backend: str
    toolkit: tuple[int, ...] = ()
    runtime: str | None = None  # the CUDA libraries, without which it runs on the processor
    precision: str = ""  # of a SYCL build's arithmetic

    @property
    def version(self) -> str:
        return ".".join(map(str, self.toolkit)) or self.precision

    @property
    def name(self) -> str:
        return f"{self.tag}-{self.backend}-{self.version}".rstrip("-")

    @property
    def title(self) -> str:
        return f"{BACKENDS[self.backend]} {self.version}".strip()


@dataclass(frozen=True)
class Ladder:
    """The builds to try in turn, and why a faster one is not among them."""

    packages: tuple[Package, ...]
    reasons: tuple[str, ...] = ()


def read_package(file: str, neighbours: Iterable[str]) -> Package | None:
    """Parse an archive's name, and find its CUDA libraries among `neighbours`.

    Return None if the name is not that of a llama.cpp build.
    """
    found = _NAME.fullmatch(file)
    if not found:
        return None
    system = _SYSTEMS[found["system"]]
    architecture = found["architecture"]
    plain = "metal" if (system, architecture) == ("macos", "arm64") else "cpu"
    runtime = re.compile(rf"cudart-llama-(b\d+-)?bin-{re.escape(found['suffix'])}\.(zip|tar\.gz)")
    return Package(
        file,
        found["tag"],
        system,
        architecture,
        found["backend"] or plain,
        tuple(int(part) for part in (found["toolkit"] or "").split(".") if part),
        next(filter(runtime.fullmatch, neighbours), None),
        found["precision"] or "",
    )


def choose_packages(host: Host, files: Iterable[str], backend: str | None = None) -> Ladder:
    """Return the builds to try on this host, best first.

    With a `backend`, only its builds count. Otherwise the order is CUDA, Vulkan or Metal, and CPU.
    """
    names = sorted(files)  # which puts fp16, the faster, before fp32
    native = []
    for name in names:
        package = read_package(name, names)
        if package and package.system == host.system and package.architecture == host.architecture:
            native.append(package)
    native.sort(key=lambda package: package.toolkit, reverse=True)
    chosen: list[Package] = []
    reasons = []
    for wanted in [backend] if backend else _backends(host):
        obstacles = {p: _obstacle(host, p) for p in native if p.backend == wanted}
        usable = [package for package, obstacle in obstacles.items() if obstacle is None]
        chosen += _likeliest_first(host, usable)
        if obstacles and not usable:
            package, obstacle = obstacles.popitem()  # the oldest toolkit asks the least
            reasons.append(f"The {package.title} build {obstacle}.")
    return Ladder(tuple(chosen), tuple(reasons))


def _likeliest_first(host: Host, newest_first: list[Package]) -> list[Package]:
    """Move back the CUDA builds whose code for a card is newer than its driver can compile."""
    if not any(card in _COMPILED_BY_DRIVER for card in host.compute_capabilities):
        return newest_first
    too_new = [p for p in newest_first if p.backend == "cuda" and p.toolkit > host.driver_cuda]
    return [package for package in newest_first if package not in too_new] + too_new[::-1]


def _backends(host: Host) -> list[str]:
    # ROCm and SYCL are installed only on request. They need more of the system than its driver,
    # or run on few cards, and Vulkan decodes about as fast.
    wanted = {
        "cuda": host.nvidia_driver is not None,
        "metal": True,
        "vulkan": host.graphics != "none",
        "cpu": True,
    }
    return [backend for backend, is_wanted in wanted.items() if is_wanted]


def _obstacle(host: Host, package: Package) -> str | None:
    """Return why the build cannot run on this host, or None if it can."""
    if host.system == "linux":
        if host.glibc is None:
            return "needs glibc, which this system does not use"
        newer = package.backend in ("cuda", "rocm", "sycl") or host.architecture == "arm64"
        if newer and host.glibc < _NEWER_GLIBC:
            return "needs glibc {}.{}, and this system has {}.{}".format(*_NEWER_GLIBC, *host.glibc)
    return _cuda_obstacle(host, package) if package.backend == "cuda" else None


def _cuda_obstacle(host: Host, package: Package) -> str | None:
    major = package.toolkit[0] if package.toolkit else 0
    if major not in _CUDA_DRIVERS:
        return "uses a CUDA version whose needs this Fitroom does not know"
    if host.nvidia_driver is None:
        return "needs an NVIDIA card with its driver"
    if host.nvidia_driver < _CUDA_DRIVERS[major]:
        return f"needs NVIDIA driver {_CUDA_DRIVERS[major]}, and yours is {host.nvidia_driver}"
    if any(card < _CUDA_OLDEST_CARDS[major] for card in host.compute_capabilities):
        return "no longer supports a card of this age"
    blackwell = any(card >= _BLACKWELL for card in host.compute_capabilities)
    if blackwell and package.toolkit < _CUDA_FOR_BLACKWELL:
        return "is too old for an RTX 50 card, and the newer one needs a newer NVIDIA driver"
    return None if package.runtime else "has no CUDA libraries in this release yet"
