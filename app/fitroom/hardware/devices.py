"""Joins what the system and the engine each know of the GPUs. Lists are never matched by index."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fitroom.core.machine import Gpu
from fitroom.hardware.ratings import plain_name

# In order of preference, with how the engine starts a device's name.
BACKENDS = {
    "cuda": "CUDA",
    "metal": "MTL",
    "rocm": "ROCm",
    "sycl": "SYCL",
    "vulkan": "Vulkan",
    "rpc": "RPC",
}
_SAME_FREE_MIB = 128


def numbered(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """Give each GPU without a name from an engine the one that it would probably get."""
    seen: Counter[str] = Counter()
    named = []
    for gpu in gpus:
        named.append(replace(gpu, id=gpu.id or f"{BACKENDS[gpu.backend]}{seen[gpu.backend]}"))
        seen[gpu.backend] += 1
    return tuple(named)


def join(listed: Sequence[Gpu], known: Sequence[Gpu]) -> tuple[list[Gpu], list[Gpu]]:
    """Return the engine's GPUs with the system's facts added, and those that it does not see."""
    usable = _one_backend_each(listed)
    joined = {gpu.id: gpu for gpu in usable}
    unseen = list(known)
    paired = set()
    for name in {_key(gpu) for gpu in usable}:
        theirs = _by_free([gpu for gpu in usable if _key(gpu) == name])
        ours = _by_free([gpu for gpu in known if _key(gpu) == name])
        for device, twin in zip(theirs, ours, strict=False):
            joined[device.id] = _merged(device, twin)
            paired.add(device.id)
            unseen.remove(twin)
    # AMD's and Intel's drivers spell names in several ways, so pair a lone pair of one maker.
    for maker in ("amd", "intel"):
        theirs = [g for g in joined.values() if g.id not in paired and maker in plain_name(g.name)]
        ours = [gpu for gpu in unseen if maker in plain_name(gpu.name)]
        if len(theirs) == len(ours) == 1:
            joined[theirs[0].id] = _merged(theirs[0], ours[0])
            unseen.remove(ours[0])
    return list(joined.values()), unseen


def _key(gpu: Gpu) -> str:
    return gpu.id if gpu.backend == "rpc" else plain_name(gpu.name).removeprefix("nvidia ")


def _one_backend_each(listed: Sequence[Gpu]) -> list[Gpu]:
    """A build with CUDA and Vulkan lists each card twice."""
    rank = {backend: place for place, backend in enumerate(BACKENDS)}

    def outranked(gpu: Gpu) -> bool:
        own = rank.get(gpu.backend, len(rank))
        return any(_key(g) == _key(gpu) and rank.get(g.backend, len(rank)) < own for g in listed)

    return [gpu for gpu in listed if not outranked(gpu)]


def _by_free(twins: list[Gpu]) -> list[Gpu]:
    """Only how full they are tells two cards of one model apart."""
    most = max((gpu.free_mib for gpu in twins), default=0)
    return sorted(twins, key=lambda gpu: (most - gpu.free_mib) // _SAME_FREE_MIB)


def _merged(device: Gpu, twin: Gpu) -> Gpu:
    # NVML counts every program. The engine's figure may not, and has its own context taken off.
    trusted = twin if twin.backend == "cuda" and not twin.unified else device
    shares_ram = device.unified or twin.unified
    free_mib = trusted.free_mib if shares_ram else min(trusted.free_mib, twin.free_mib or 1 << 30)
    return replace(
        twin,
        id=device.id,
        name=trusted.name,
        backend=device.backend,
        # Only under Vulkan does the engine say; any other build's word rests on the name.
        unified=device.unified or (twin.unified and device.backend != "vulkan"),
        vram_mib=trusted.vram_mib,
        free_mib=free_mib,
    )
