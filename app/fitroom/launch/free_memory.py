"""How much memory a plan may count on, given the models that leave and those that stay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fitroom.core.machine import Machine
from fitroom.core.measurement import DeviceHeld
from fitroom.core.server import Launch
from fitroom.hardware.readings import unavailable_mib


@dataclass(frozen=True)
class MemoryUse:
    """What one model was planned to take, and how much of that it has taken so far."""

    launch: Launch
    pid: int | None = None  # None before its engine has started.
    held: Sequence[DeviceHeld] = ()  # By the engine's own log.
    is_loading: bool = False


def machine_after(
    machine: Machine, leaving: Sequence[MemoryUse], staying: Sequence[MemoryUse]
) -> Machine:
    """Return the machine as it will be when some models have left and the rest are loaded."""
    for use in leaving:
        machine = _without(machine, use)
    for use in staying:
        machine = _with_all_of(machine, use)
    return machine


def least_free(first: Machine, second: Machine) -> Machine:
    """Return the same machine with only the memory that is free in both of these views."""
    gpus = tuple(
        replace(one, free_mib=min(one.free_mib, other.free_mib))
        for one, other in zip(first.gpus, second.gpus, strict=True)
    )
    return replace(first, gpus=gpus, ram_free_mib=min(first.ram_free_mib, second.ram_free_mib))


def _without(machine: Machine, use: MemoryUse) -> Machine:
    if use.pid is None:
        return machine
    logged = {device.id: device.used_mib for device in use.held}
    # The engine's log leaves out the driver's own share, which the plan has.
    planned = {device.id: device.used_mib for device in use.launch.plan.devices}
    free_before = {gpu.id: gpu.free_mib for gpu in use.launch.machine.gpus}
    gpus = []
    for gpu in machine.gpus:
        ours = max(planned.get(gpu.id, 0), logged.get(gpu.id, 0))
        # No more can come back than was free before it started, unless another program has left.
        most = max(free_before.get(gpu.id, 0), gpu.free_mib + logged.get(gpu.id, 0))
        gpus.append(replace(gpu, free_mib=min(gpu.free_mib + ours, most, gpu.vram_mib)))
    ram_free_mib = min(machine.ram_free_mib + unavailable_mib(use.pid), machine.ram_mib)
    return replace(machine, gpus=tuple(gpus), ram_free_mib=ram_free_mib)


def _with_all_of(machine: Machine, use: MemoryUse) -> Machine:
    """Take away what looks free and is not: mapped weights, and what a load has yet to take."""
    taken_mib = 0 if use.pid is None else unavailable_mib(use.pid)
    more_ram_mib = max(use.launch.plan.ram_used_mib - taken_mib, 0)
    machine = replace(machine, ram_free_mib=max(machine.ram_free_mib - more_ram_mib, 0))
    if not use.is_loading:
        return machine
    logged = {device.id: device.used_mib for device in use.held}
    planned = {device.id: device.used_mib for device in use.launch.plan.devices}
    gpus = []
    for gpu in machine.gpus:
        more_mib = max(planned.get(gpu.id, 0) - logged.get(gpu.id, 0), 0)
        gpus.append(replace(gpu, free_mib=max(gpu.free_mib - more_mib, 0)))
    return replace(machine, gpus=tuple(gpus))
