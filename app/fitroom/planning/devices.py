"""Which GPUs are worth using, in what combinations, and how fast their memory is."""

import functools
import re
from collections import Counter
from dataclasses import replace
from itertools import combinations

from fitroom.core.machine import Gpu, Machine
from fitroom.core.options import LaunchOptions

NO_GPU = "none"
DEFAULT_RAM_GBPS = 51.2  # two channels of DDR4-3200
_WORKER_GBPS = 50.0  # nothing is known of an RPC worker, so take it for a processor
_TYPICAL_GBPS = ((6144, 224.0), (8192, 290.0), (12288, 430.0), (16384, 550.0))  # by MiB of VRAM
_LARGE_CARD_GBPS = 900.0
# Rated FP32 operations for each byte of bandwidth, which is much the same across a generation.
_FLOPS_PER_BYTE = (
    (r"GB10|Spark", 110.0),
    (r"Apple M5\b", 100.0),  # with the matrix units that each of its cores has
    (r"RTX 40\d\d|\bAda\b|\bL40?S?\b|\bRX 90\d0|\bR9700\b", 75.0),
    (r"RTX 50[5-9]0|RTX PRO|Blackwell", 57.0),
    (r"Radeon.* (80\d0S|\d{3}M)\b|Strix", 58.0),
    (r"RTX 20\d\d|GTX|Tesla|Quadro|\bMI\d0\b|Apple M1\b|\bRX ([45]\d0|5\d00)\b|Vega", 26.0),
    (r"Radeon|\bRX \d|Apple", 34.0),
)
_USUAL_FLOPS_PER_BYTE = 38.0  # the RTX 30 series
_NO_MATRIX_UNITS = (
    r"GTX|\b[PM]\d{1,4}\b(?<!Apple M\d)|\bRX ([45]\d0|5\d00)\b|Vega|\bMI\d0\b|\bIris\b|HD G"
)
_ID_PREFIXES = {"cuda": "CUDA", "rocm": "ROCm", "metal": "MTL", "rpc": "RPC"}
_SLOWER_THAN_ITS_PROCESSOR = re.compile(r"HD Graphics|\bIris\b|Radeon\(TM\) Graphics|RAPHAEL")
_MOST_FOR_EVERY_COMBINATION = 3


def with_ids(machine: Machine) -> Machine:
    """Name each GPU as the engine would, where no engine has."""
    if all(gpu.id for gpu in machine.gpus):
        return machine
    seen: Counter[str] = Counter()
    gpus = []
    for gpu in machine.gpus:
        prefix = _ID_PREFIXES.get(gpu.backend, "Vulkan")
        gpus.append(replace(gpu, id=gpu.id or f"{prefix}{seen[prefix]}"))
        seen[prefix] += 1
    return replace(machine, gpus=tuple(gpus))


def is_worker(gpu: Gpu) -> bool:
    return gpu.backend == "rpc"


def keeps_upload_buffer(gpu: Gpu) -> bool:
    """Vulkan sends a mapped tensor to a card through page-locked RAM of its size, and keeps that.

    A file that is read goes up in small pieces instead.
    """
    return gpu.backend == "vulkan" and not gpu.unified


def usable_gpus(machine: Machine, options: LaunchOptions) -> tuple[Gpu, ...]:
    """In the engine's own order, which puts workers first and is what a tensor split refers to."""
    if options.gpu_layers == 0:
        return ()
    if options.devices:
        return tuple(gpu for name in options.devices for gpu in machine.gpus if gpu.id == name)
    workers = [gpu for gpu in machine.gpus if is_worker(gpu) and options.rpc]
    local = [gpu for gpu in machine.gpus if not is_worker(gpu)]
    integrated = [
        gpu
        for gpu in local
        if options.gpu_layers or not _SLOWER_THAN_ITS_PROCESSOR.search(gpu.name)
    ]
    return (*workers, *([gpu for gpu in local if not gpu.unified] or integrated[:1]))


def gpu_groups(machine: Machine, options: LaunchOptions) -> list[tuple[Gpu, ...]]:
    """The sets of GPUs to try: fewer before more, and faster before slower."""
    gpus = usable_gpus(machine, options)
    if options.tensor_split:
        return [tuple(g for g, share in zip(gpus, options.tensor_split, strict=False) if share)]
    if options.split_mode == "none" and (options.devices or options.main_gpu is not None):
        return [(gpu,) for gpu in gpus[options.main_gpu or 0 :][:1]]
    if options.devices:
        return [gpus] if gpus else []
    workers = tuple(filter(is_worker, gpus))
    cards = sorted(gpus[len(workers) :], key=lambda g: (-gpu_gbps(g, machine), -g.free_mib))
    found: list[tuple[Gpu, ...]] = [(card,) for card in cards]
    if options.split_mode == "tensor":
        found = [tuple(cards)]
    elif options.split_mode != "none" and len(cards) <= _MOST_FOR_EVERY_COMBINATION:
        found += [group for n in range(2, len(cards) + 1) for group in combinations(cards, n)]
    elif options.split_mode != "none":
        roomy = sorted(cards, key=lambda card: -card.free_mib)
        found += [tuple(c for c in cards if c in roomy[:n]) for n in range(2, len(cards) + 1)]
    return [workers + group for group in found or [()] if workers + group]


def known_gbps(gpu: Gpu, machine: Machine) -> float | None:
    return gpu.gbps or gpu.rated_gbps or (machine.ram_gbps if gpu.unified else None)


def gpu_gbps(gpu: Gpu, machine: Machine) -> float:
    known = known_gbps(gpu, machine)
    if known:
        return known
    if is_worker(gpu):
        return _WORKER_GBPS
    if gpu.unified:
        return 2 * DEFAULT_RAM_GBPS
    return next((gbps for mib, gbps in _TYPICAL_GBPS if gpu.vram_mib <= mib), _LARGE_CARD_GBPS)


@functools.lru_cache(maxsize=256)
def flops_per_byte(name: str) -> float:
    matches = (ratio for pattern, ratio in _FLOPS_PER_BYTE if re.search(pattern, name, re.I))
    return next(matches, _USUAL_FLOPS_PER_BYTE)


@functools.lru_cache(maxsize=256)
def has_matrix_units(name: str) -> bool:
    return not re.search(_NO_MATRIX_UNITS, name, re.I)


@functools.lru_cache(maxsize=256)
def is_for_laptops(name: str) -> bool:
    return bool(re.search("Laptop|Mobile|Max-Q", name, re.I))


def ram_gbps(machine: Machine) -> float:
    shared = (gpu.gbps for gpu in machine.gpus if gpu.unified and gpu.gbps)
    return machine.ram_gbps or next(shared, DEFAULT_RAM_GBPS)
