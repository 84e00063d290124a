"""Finds the programs whose memory would make a launch clearly faster."""

from collections.abc import Sequence
from dataclasses import replace

from fitroom.core import units
from fitroom.core.machine import Machine
from fitroom.core.plan import Plan, Verdict
from fitroom.core.server import Launch
from fitroom.engines.snapshot import Snapshot
from fitroom.hardware.programs import Program
from fitroom.launch.resolve import plan_launch

_CLEARLY_FASTER = 1.2
_MOST_PROGRAMS = 3
_VRAM_WORTH = 4  # A MiB on the card is scarcer than one of RAM.


def closing_advice(snapshot: Snapshot, launch: Launch) -> str | None:
    """Return a sentence that names the fewest programs to close, if that would clearly help."""
    if not launch.engine.traits.tunable or launch.plan.verdict is Verdict.GPU:
        return None
    machine = launch.machine
    # Listing the processes takes time, so first see whether any memory could help.
    everything = Program("", machine.ram_mib, {gpu.id: gpu.vram_mib for gpu in machine.gpus})
    if snapshot.described or not _better_plan(launch, [everything]):
        return None
    largest = sorted(snapshot.programs(machine), key=_worth, reverse=True)[:_MOST_PROGRAMS]
    alone = [[program] for program in largest]
    together = [largest[:count] for count in range(2, len(largest) + 1)]
    for programs in (*alone, *together):
        better = _better_plan(launch, programs)
        if better:
            return _advice(programs, launch.plan, better)
    return None


def _worth(program: Program) -> int:
    return program.ram_mib + _VRAM_WORTH * sum(program.vram_mib.values())


def _better_plan(launch: Launch, closed: Sequence[Program]) -> Plan | None:
    """Return the plan without these programs, if it is clearly better at the same context."""
    now = launch.plan
    freed = replace(launch, machine=_without(launch.machine, closed))
    plan = plan_launch(freed, context=now.context).plan
    if not plan.verdict.in_memory or not plan.decode_tps:
        return None
    is_faster = plan.decode_tps >= _CLEARLY_FASTER * (now.decode_tps or 0)
    return plan if is_faster or not now.verdict.in_memory else None


def _without(machine: Machine, closed: Sequence[Program]) -> Machine:
    ram_mib = sum(program.ram_mib for program in closed)
    gpus = []
    for gpu in machine.gpus:
        vram_mib = sum(program.vram_mib.get(gpu.id, 0) for program in closed)
        free_mib = gpu.free_mib + (ram_mib if gpu.unified else vram_mib)
        gpus.append(replace(gpu, free_mib=min(free_mib, gpu.vram_mib)))
    ram_free_mib = min(machine.ram_free_mib + ram_mib, machine.ram_mib)
    return replace(machine, ram_free_mib=ram_free_mib, gpus=tuple(gpus))


def _advice(programs: Sequence[Program], now: Plan, better: Plan) -> str:
    *others, last = (program.name for program in programs)
    names = f"{', '.join(others)} and {last} hold" if others else f"{last} holds"
    held = f"{units.memory(sum(program.ram_mib for program in programs))} of RAM"
    vram_mib = sum(sum(program.vram_mib.values()) for program in programs)
    if vram_mib:
        held += f" and {units.memory(vram_mib)} of GPU memory"
    speed = units.speed(better.decode_tps or 0)
    if now.verdict.in_memory:
        gain = f"write about {speed} instead of {units.speed(now.decode_tps or 0)}"
    else:
        gain = f"fit in memory, and write about {speed}"
    them = "them" if others else "it"
    return f"{names} {held}. If you close {them} before the model starts, the model should {gain}."
