"""What the registry and kernel32 say: the processor, and AMD and Intel GPUs."""

import ctypes
import platform
import re
import struct
import sys
from contextlib import suppress
from typing import Any

import psutil

from fitroom.core.gauges import GpuReading
from fitroom.core.machine import Cpu, Gpu
from fitroom.core.units import MIB

assert sys.platform == "win32"
import winreg  # noqa: E402

NAME = "windows"
_VECTOR = {39: "AVX", 40: "AVX2", 41: "AVX512", 19: "NEON"}  # for IsProcessorFeaturePresent
_RELATION_PROCESSOR_CORE = 0


def cpu() -> Cpu:
    name = _value(r"HARDWARE\DESCRIPTION\System\CentralProcessor\0", "ProcessorNameString")
    present = ctypes.windll.kernel32.IsProcessorFeaturePresent
    vector = tuple(word for feature, word in _VECTOR.items() if present(feature))
    cores = _performance_cores() or psutil.cpu_count(logical=False) or 1
    return Cpu(str(name or platform.processor()).strip(), cores, vector)


def memory_bytes() -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.total, memory.available


def gpus() -> tuple[Gpu, ...]:
    found = {}
    for path in _present_adapters():
        name = str(_value(path, "DriverDesc") or "")
        if re.search("AMD|Radeon|Intel", name):
            size = _value(path, "HardwareInformation.qwMemorySize") or 0
            mib = (int.from_bytes(size, "little") if isinstance(size, bytes) else int(size)) // MIB
            adapter = path.rpartition("\\")[0].lower()  # each of its outputs has a key under it
            driver = _value(path, "DriverVersion")
            found[adapter] = Gpu(name, "vulkan", mib, mib, driver=driver, set_aside_mib=mib)
    return tuple(found.values())


def reading(gpu: Gpu) -> GpuReading | None:
    return None  # only NVML is read on Windows


def _present_adapters() -> list[str]:
    """DEVICEMAP is rebuilt at each start, so it leaves out cards that were removed."""
    paths = []
    with (
        suppress(OSError),
        winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DEVICEMAP\VIDEO") as key,
    ):
        for index in range(winreg.QueryInfoKey(key)[1]):
            hit = re.match(r"(?i)\\Registry\\Machine\\(.+)", str(winreg.EnumValue(key, index)[1]))
            if hit:
                paths.append(hit[1])
    return paths


def _performance_cores() -> int:
    query = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
    length = ctypes.c_ulong(0)
    query(_RELATION_PROCESSOR_CORE, None, ctypes.byref(length))
    records = ctypes.create_string_buffer(length.value)
    if not query(_RELATION_PROCESSOR_CORE, records, ctypes.byref(length)):
        return 0
    classes = []
    offset = 0
    while offset < length.value:
        _, size, _, efficiency_class = struct.unpack_from("<IIBB", records, offset)
        classes.append(efficiency_class)
        offset += size
    return classes.count(max(classes, default=0))  # a higher class is a faster core


def _value(path: str, name: str) -> Any:
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return winreg.QueryValueEx(key, name)[0]
    except OSError:
        return None
