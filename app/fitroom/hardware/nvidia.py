"""NVIDIA cards through NVML. The library can be missing or hang, and any field unsupported."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import pynvml

from fitroom.core.gauges import GpuReading
from fitroom.core.machine import Gpu
from fitroom.core.units import MIB

T = TypeVar("T")
PATIENCE_SECONDS = 8.0  # waking a laptop's sleeping card takes a few
_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80  # heat and power brakes; the power cap is normal under load
_POWER_SAVING_LANES = 2
_turn = threading.Lock()


class Unreadable(Exception):
    """There is an NVIDIA driver, and it does not answer."""


def cards() -> tuple[Gpu, ...]:
    def describe_all() -> tuple[Gpu, ...]:
        found = []
        failure = None
        for index, handle in enumerate(_handles()):
            try:
                found.append(_describe(index, handle))
            except pynvml.NVMLError as error:  # one lost card leaves the others usable
                failure = error
        if failure and not found:
            raise failure
        return tuple(found)

    try:
        return _patiently(describe_all)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            return ()
        raise Unreadable(str(error)) from error


def reading(gpu: Gpu) -> GpuReading | None:
    def read() -> GpuReading | None:
        handle = _handle_of(gpu)
        return None if handle is None else _read(gpu, handle)

    try:
        return _patiently(read)
    except (pynvml.NVMLError, Unreadable):
        return None


def memory_by_process(gpu: Gpu) -> dict[int, int]:
    """Return the MiB that each process holds on a card, by its id. Windows does not tell."""

    def read() -> dict[int, int]:
        # With an older driver, the names without a version raise an error of another kind.
        queries = (
            pynvml.nvmlDeviceGetComputeRunningProcesses_v3,
            pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
        )
        handle = _handle_of(gpu)
        held = {}
        for query in queries if handle is not None else ():
            for process in _optional(query, handle) or ():
                held[process.pid] = (process.usedGpuMemory or 0) // MIB
        return held

    try:
        return _patiently(read)
    except (pynvml.NVMLError, Unreadable):
        return {}


def _patiently(work: Callable[[], T]) -> T:
    """Give up on a call that hangs. It keeps the turn, so hung threads do not pile up."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            _initialise()
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        finally:
            _turn.release()

    if _turn.acquire(timeout=PATIENCE_SECONDS):
        thread = threading.Thread(target=run, name="fitroom-nvml", daemon=True)
        thread.start()
        thread.join(PATIENCE_SECONDS)
    if not outcome.done():
        raise Unreadable(f"no answer in {PATIENCE_SECONDS:.0f} s")
    return outcome.result()


@functools.cache
def _initialise() -> None:
    pynvml.nvmlInit()


def _handles() -> list[Any]:
    indices = range(pynvml.nvmlDeviceGetCount())
    found = (_optional(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices)
    return [handle for handle in found if handle is not None]


def _handle_of(gpu: Gpu) -> Any:
    return next((h for h in _handles() if _optional(pynvml.nvmlDeviceGetUUID, h) == gpu.uuid), None)


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _own_memory(handle: Any) -> Any:
    """None for a board that shares RAM. A card that is lost or switched off raises."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
    return None


def _describe(index: int, handle: Any) -> Gpu:
    memory = _own_memory(handle)
    generation = _optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    max_width = _optional(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
    cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)  # 13040 stands for 13.4.
    clock_mhz = _optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    bus_bits = _optional(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    return Gpu(
        name=_optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        backend="cuda",
        vram_mib=memory.total // MIB if memory else 0,
        free_mib=memory.free // MIB if memory else 0,
        gbps=round(clock_mhz * bus_bits / 4000, 1) if clock_mhz and bus_bits else None,
        unified=memory is None,
        id=f"CUDA{index}",
        uuid=_optional(pynvml.nvmlDeviceGetUUID, handle),
        driver=_optional(pynvml.nvmlSystemGetDriverVersion),
        driver_cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        compute_capability=capability[0] + capability[1] / 10 if capability else None,
        pcie_generation=generation,
        pcie_width=_slot_width(handle, generation) or max_width,
        pcie_max_width=max_width,
    )


def _slot_width(handle: Any, max_generation: int | None) -> int | None:
    """Return the lanes that the slot gives the card, or None if power saving may hide them.

    The maximum that NVML reports is the card's own, whatever slot it is in. An idle card slows its
    link, and mostly keeps its lanes. Some go down to one or two.
    """
    width: int | None = _optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    generation = _optional(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle)
    is_busy = generation is not None and generation == max_generation
    return width if is_busy or (width or 0) > _POWER_SAVING_LANES else None


def _read(gpu: Gpu, handle: Any) -> GpuReading:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    load = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    brakes = _optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    return GpuReading(
        gpu.id,
        gpu.name,
        gpu.vram_mib,
        used_mib=memory.used // MIB if memory else None,
        load_percent=load.gpu if load else None,
        celsius=_optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        watts=milliwatts / 1000 if milliwatts else None,
        throttled=bool((brakes or 0) & _SLOWDOWNS),
    )
