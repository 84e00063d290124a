"""What a GPU's name tells: its rated bandwidth, and whether it shares the machine's RAM."""

import functools
import re
import tomllib
from dataclasses import replace
from typing import Any

from fitroom.core.machine import Gpu
from fitroom.storage.resources import resource


def plain_name(name: str) -> str:
    """A name as drivers agree on it: lower case, without marks or the driver's own suffix."""
    bare = re.sub(r"\([^()]*\)", " ", name.lower())
    spaced = re.sub(r"(?<=\d)(ti|super|xtx|xt)\b|\b(rtx|gtx|rx)(?=\d)", r" \1\2 ", bare)
    return " ".join(re.findall(r"[a-z0-9]+", spaced))


def with_ratings(gpu: Gpu) -> Gpu:
    name = plain_name(gpu.name)
    rated = _rated_gbps(name, gpu.vram_mib)
    return replace(gpu, gbps=gpu.gbps or rated, rated_gbps=rated)


def shares_ram(gpu: Gpu) -> bool:
    name = plain_name(gpu.name)
    integrated = any(re.search(pattern, name) for pattern in _table()["integrated"])
    return gpu.unified or (integrated and gpu.backend != "rpc")


def sets_memory_aside(gpu: Gpu) -> bool:
    """An integrated Radeon's firmware keeps memory for it, which the system never sees as RAM."""
    return gpu.unified and bool(re.search(r"\b(amd|radeon)\b", plain_name(gpu.name)))


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads(resource("gpus.toml").read_text(encoding="utf-8"))


def _rated_gbps(name: str, vram_mib: int) -> float | None:
    rates = _table()["laptop" if re.search(r"\b(laptop|mobile|max q)\b", name) else "gbps"]
    key = max((key for key in rates if f" {key} " in f" {name} "), key=len, default=None)
    if key is None:
        return None
    rate = rates[key]
    if isinstance(rate, dict):
        rate = rate[min(rate, key=lambda gib: abs(int(gib) * 1024 - vram_mib))]
    return float(rate)
