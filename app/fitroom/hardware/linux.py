"""What /proc and /sys say: the processor, a container's limits, and AMD and Intel GPUs."""

import math
import os
import platform
import re
import sys
from dataclasses import replace
from pathlib import Path

import psutil

from fitroom.core.gauges import GpuReading
from fitroom.core.machine import Cpu, Gpu
from fitroom.core.units import MIB

NAME = "linux"
ROOT = Path("/")
_VECTOR = {"avx": "AVX", "avx2": "AVX2", "avx512f": "AVX512", "asimd": "NEON", "sve": "SVE"}
_VENDORS = {"1002": "AMD", "8086": "Intel"}
_PCIE_GENERATIONS = {"2.5": 1, "5.0": 2, "8.0": 3, "16.0": 4, "32.0": 5, "64.0": 6}  # by GT/s
_PCI_NAMES = ("usr/share/hwdata/pci.ids", "usr/share/misc/pci.ids")


def cpu() -> Cpu:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", _text(ROOT / "proc/cpuinfo"), re.MULTILINE))
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    name = facts.get("model name") or facts.get("Model") or platform.machine()
    return Cpu(name, _cores(), tuple(word for flag, word in _VECTOR.items() if flag in flags))


def memory_bytes() -> tuple[int, int]:
    """The total, and what is available, within a container's limit."""
    memory = psutil.virtual_memory()
    total = memory.total
    available = memory.available
    for group in _control_groups():
        limit = _number(group / "memory.max") or _number(group / "memory/memory.limit_in_bytes")
        if limit and limit < memory.total:
            figures = _text(group / "memory.stat") or _text(group / "memory/memory.stat")
            held = re.findall(r"^(?:anon|shmem|total_rss) (\d+)", figures, re.MULTILINE)
            total = min(total, limit)
            available = min(available, limit - sum(map(int, held)))
    return total, max(available, 0)


def gpus() -> tuple[Gpu, ...]:
    found = []
    for device in _devices():
        vendor = _text(device / "vendor").removeprefix("0x")
        if vendor in _VENDORS:
            total = (_number(device / "mem_info_vram_total") or 0) // MIB
            used = (_number(device / "mem_info_vram_used") or 0) // MIB
            address = device.resolve().name
            gpu = Gpu(_name(device, vendor), "vulkan", total, total - used, uuid=address)
            gpu = replace(gpu, set_aside_mib=total)
            # An Intel card reports a link inside itself, of one slow lane.
            found.append(_with_link(gpu, device) if vendor == "1002" else gpu)
    return tuple(found)


def _with_link(gpu: Gpu, device: Path) -> Gpu:
    """A link is as good as the worst of the bridges between the card and the processor."""
    bridges = (device.resolve(), *device.resolve().parents)
    widths = [width for path in bridges if (width := _number(path / "max_link_width"))]
    speeds = (_text(path / "max_link_speed").partition(" ")[0] for path in bridges)
    generations = [_PCIE_GENERATIONS[speed] for speed in speeds if speed in _PCIE_GENERATIONS]
    width = min(widths, default=None)
    generation = min(generations, default=None)
    return replace(gpu, pcie_generation=generation, pcie_width=width, pcie_max_width=width)


def reading(gpu: Gpu) -> GpuReading | None:
    device = next((path for path in _devices() if path.resolve().name == gpu.uuid), None)
    if device is None:
        return None
    pools = ("vram", "gtt") if gpu.unified else ("vram",)
    used = sum(_number(device / f"mem_info_{pool}_used") or 0 for pool in pools)
    sensors = next(device.glob("hwmon/hwmon*"), device)
    millidegrees = _number(sensors / "temp1_input")
    microwatts = _number(sensors / "power1_average") or _number(sensors / "power1_input")
    return GpuReading(
        gpu.id,
        gpu.name,
        gpu.vram_mib,
        used_mib=used // MIB if used else None,
        load_percent=_number(device / "gpu_busy_percent"),
        celsius=millidegrees // 1000 if millidegrees else None,
        watts=microwatts / 1e6 if microwatts else None,
    )


def _cores() -> int:
    allowed: set[int] = set()
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
    performance = {
        number
        for first, last in re.findall(
            r"(\d+)(?:-(\d+))?", _text(ROOT / "sys/devices/cpu_core/cpus")
        )
        for number in range(int(first), int(last or first) + 1)
    }
    siblings = {
        _text(ROOT / f"sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list") or number
        for number in (allowed & performance or allowed)
    }
    quotas = (_text(group / "cpu.max").split() for group in _control_groups())
    shares = [math.ceil(int(q[0]) / int(q[1])) for q in quotas if q and q[0].isdigit()]
    return max(min([len(siblings), *shares]), 1)


def _control_groups() -> list[Path]:
    own = re.search(r"^0::/(.*)$", _text(ROOT / "proc/self/cgroup"), re.MULTILINE)
    inner = Path(own[1] if own else "")
    return [ROOT / "sys/fs/cgroup" / path for path in (inner, *inner.parents)]


def _devices() -> list[Path]:
    return sorted((ROOT / "sys/class/drm").glob("renderD*/device"))


def _name(device: Path, vendor: str) -> str:
    number = _text(device / "device").removeprefix("0x")
    revision = _text(device / "revision").removeprefix("0x")
    # One AMD chip is sold as several cards, which only its revision tells apart.
    marketed = rf"(?im)^{number},\s*{revision},\s*(.+)$"
    if vendor == "1002" and (
        hit := re.search(marketed, _text(ROOT / "usr/share/libdrm/amdgpu.ids"))
    ):
        return hit[1]
    listed = rf"(?m)^{vendor} .*\n(?:[\t#].*\n)*?\t{number}  (?:.*\[)?([^\]\n]+)"
    for path in _PCI_NAMES:
        hit = re.search(listed, _text(ROOT / path))
        if hit:
            return f"{_VENDORS[vendor]} {hit[1]}"
    return f"{_VENDORS[vendor]} GPU {number}"


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdigit() else None
