"""When we plan a replacement for our own server, the memory that it holds counts as free."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import psutil

from fitroom.core.machine import Machine
from fitroom.core.measurement import DeviceHeld
from fitroom.core.server import Phase, ServerState
from fitroom.core.units import MIB


def without_server(machine: Machine, state: ServerState, held: Sequence[DeviceHeld]) -> Machine:
    if state.launch is None or state.pid is None or state.phase is Phase.SLEEPING:
        return machine
    # The engine's log leaves out the driver's own share, which the plan has.
    ours = {device.id: device.used_mib for device in state.launch.plan.devices}
    for device in held:
        ours[device.id] = max(device.used_mib, ours.get(device.id, 0))
    # No more can come back than was free before it started, unless another program has left since.
    before = {gpu.id: gpu.free_mib for gpu in state.launch.machine.gpus}
    logged = {device.id: device.used_mib for device in held}
    gpus = []
    for gpu in machine.gpus:
        most = max(before.get(gpu.id, 0), gpu.free_mib + logged.get(gpu.id, 0))
        free_mib = min(gpu.free_mib + ours.get(gpu.id, 0), most, gpu.vram_mib)
        gpus.append(replace(gpu, free_mib=free_mib))
    ram_free_mib = min(machine.ram_free_mib + _unavailable_mib(state.pid), machine.ram_mib)
    return replace(machine, gpus=tuple(gpus), ram_free_mib=ram_free_mib)


def with_ram_kept(machine: Machine, state: ServerState) -> Machine:
    """For a model that stays: the system offers its mapped weights, and they are not to be had."""
    if state.launch is None or state.pid is None:
        return machine
    offered_mib = max(state.launch.plan.ram_used_mib - _unavailable_mib(state.pid), 0)
    return replace(machine, ram_free_mib=max(machine.ram_free_mib - offered_mib, 0))


def _unavailable_mib(pid: int) -> int:
    """The part of a process's RAM that the system does not already count as available."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    if sys.platform == "linux":  # which alone counts a mapped file as available
        return (memory.rss - memory.shared) // MIB
    return memory.rss // MIB
