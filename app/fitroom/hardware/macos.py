"""What sysctl says: the processor, and the GPU of an Apple chip."""

import ctypes
import platform

import psutil

from fitroom.core.gauges import GpuReading
from fitroom.core.machine import Cpu, Gpu
from fitroom.core.units import GIB, MIB

NAME = "macos"
_VECTOR = {"avx1_0": "AVX", "avx2_0": "AVX2", "avx512f": "AVX512", "arm64": "NEON"}


def cpu() -> Cpu:
    name = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
    cores = _number("hw.perflevel0.physicalcpu") or _number("hw.physicalcpu") or 1
    vector = tuple(word for key, word in _VECTOR.items() if _number(f"hw.optional.{key}"))
    return Cpu(name or platform.machine(), cores, vector)


def memory_bytes() -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.total, memory.available


def gpus() -> tuple[Gpu, ...]:
    if not _number("hw.optional.arm64"):
        return ()
    total, available = memory_bytes()
    # Apple publishes no rule for Metal's share, so this is a low guess until an engine reports it.
    share = 3 / 4 if total > 32 * GIB else 2 / 3
    mib = min(_number("iogpu.wired_limit_mb") or int(total * share) // MIB, total // MIB)
    return (Gpu(cpu().name, "metal", mib, min(mib, available // MIB), unified=True),)


def reading(gpu: Gpu) -> GpuReading | None:
    """What Metal holds is wired, so wired memory is its use plus the kernel's own."""
    wired = getattr(psutil.virtual_memory(), "wired", None)
    return GpuReading(gpu.id, gpu.name, gpu.vram_mib, wired // MIB) if wired else None


def _sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(256)
    length = ctypes.c_size_t(256)
    query = ctypes.CDLL(None).sysctlbyname
    failed = query(name.encode(), value, ctypes.byref(length), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: length.value]


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")
