"""Reads what llama.cpp prints about itself: its help, its version and its devices."""

import re
from dataclasses import replace

from fitroom.domain.machine import Gpu
from fitroom.hardware.ratings import shares_ram

_OPTION = re.compile(r"^(?=-{1,2}[a-zA-Z])", re.MULTILINE)
_SPELLINGS = re.compile(r"(?:-{1,2}\w[\w.-]*,\s+)*-{1,2}\w[\w.-]*")
_BUILD = re.compile(r"^version: (?:.*\(build (\d+)|b?(\d+) )", re.MULTILINE)
_DEVICE = re.compile(
    r"^\s+(([A-Za-z]+)(?:\d*|\[.*\])): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE
)
_SHARED_MEMORY = re.compile(r"ggml_vulkan: (\d+) = .*\| uma: ([01])")
_BACKENDS = {"mtl": "metal", "hip": "rocm"}
_NOT_GPUS = ("blas", "cpu", "amx")
_VECTORS = ("SSE3", "AVX", "AVX2", "AVX512", "AMX_INT8", "NEON", "SVE")
# A build made outside its git history numbers itself 0 or 1.
_LOWEST_REAL_BUILD = 100


def read_options(help_text: str) -> dict[str, str]:
    """Each spelling of each flag that still works, with its paragraph of the help."""
    options: dict[str, str] = {}
    for paragraph in _OPTION.split(help_text):
        spellings = _SPELLINGS.match(paragraph)
        if spellings and "has been removed" not in " ".join(paragraph.split()):
            options |= dict.fromkeys(spellings[0].replace(",", " ").split(), paragraph)
    return options


def read_build(version_text: str) -> int | None:
    found = _BUILD.search(version_text)
    build = int(found[1] or found[2]) if found else 0
    return build if build >= _LOWEST_REAL_BUILD else None


def read_vectors(log: str) -> tuple[str, ...] | None:
    """The vector instructions on the log's system_info line, or None where it has none."""
    if not (line := re.search(r"system_info:.*", log)):
        return None
    return tuple(name for name in _VECTORS if re.search(rf"\b{name} = 1", line[0]))


def read_gpus(listing: str) -> tuple[Gpu, ...]:
    """Whether a GPU shares RAM is as the engine says, or else as its name suggests."""
    shared = {f"Vulkan{number}": uma == "1" for number, uma in _SHARED_MEMORY.findall(listing)}
    gpus = []
    for device, family, name, total_mib, free_mib in _DEVICE.findall(listing):
        backend = _BACKENDS.get(family.lower(), family.lower())
        if backend not in _NOT_GPUS and int(total_mib):
            free = min(int(free_mib), int(total_mib))
            gpu = Gpu(name.strip(), backend, int(total_mib), free, id=device)
            gpus.append(replace(gpu, unified=shared.get(device, shares_ram(gpu))))
    return tuple(gpus)
