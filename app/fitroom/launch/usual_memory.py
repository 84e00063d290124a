"""How much memory a computer usually has free, which is what a download is chosen for.

It never depends on what is free now. At first it is what such a computer has with a browser open.
After some days of use it is what this one had, and it then changes only from one day to the next.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from fitroom.core.machine import Gpu, Machine
from fitroom.hardware.machine_file import DESKTOP_VRAM_MIB
from fitroom.planning.identity import machine_key
from fitroom.storage.database import unless_full
from fitroom.storage.workspace import Workspace

_RAM = "RAM"
_DAY_S = 86_400
_LEAST_DAYS = 5
_MOST_DAYS = 15
_KEPT_DAYS = 180
# What the system and a browser take: this share of the RAM, up to the limit.
_TAKEN_SHARE = {"windows": 3 / 8, "linux": 1 / 4, "macos": 1 / 4}
_TAKEN_LIMIT_MIB = {"windows": 12_288, "linux": 8192, "macos": 8192}
_WINDOWS_DESKTOP_VRAM_MIB = 1024
_DESKTOP_VRAM_SHARE = 1 / 8  # A desktop takes less of a small card.
_WORKER_FREE_SHARE = 3 / 4


def note_free_memory(workspace: Workspace, machine: Machine) -> None:
    """Record what a launch found free. Each day keeps its most, since other models take some."""
    pools = {_RAM: machine.ram_free_mib}
    pools |= {_pool_of(gpu, machine): gpu.free_mib for gpu in _cards(machine)}
    today = _today()
    with unless_full(), workspace.database.transaction() as connection:
        connection.execute("DELETE FROM free_memory WHERE day < ?", (today - _KEPT_DAYS,))
        connection.executemany(
            "INSERT INTO free_memory VALUES (?, ?, ?, ?) ON CONFLICT (machine, pool, day) "
            "DO UPDATE SET free_mib = max(free_mib, excluded.free_mib)",
            [(machine_key(machine), pool, today, free_mib) for pool, free_mib in pools.items()],
        )


def learnt_free_mib(workspace: Workspace, machine: Machine) -> dict[str, int]:
    """Return the median of the last days before today, for each pool that has enough of them."""
    by_pool = defaultdict(list)
    for row in workspace.database.execute(
        "SELECT pool, free_mib FROM free_memory WHERE machine = ? AND day < ? ORDER BY day DESC",
        (machine_key(machine), _today()),
    ):
        by_pool[row["pool"]].append(row["free_mib"])
    return {
        pool: statistics.median_low(days[:_MOST_DAYS])
        for pool, days in by_pool.items()
        if len(days) >= _LEAST_DAYS
    }


def usual_machine(machine: Machine, learnt_mib: Mapping[str, int]) -> Machine:
    """Return the machine with its usual free memory, in place of what is free now."""
    share_mib = int(machine.ram_mib * _TAKEN_SHARE[machine.system])
    typical_mib = machine.ram_mib - min(share_mib, _TAKEN_LIMIT_MIB[machine.system])
    ram_free_mib = min(learnt_mib.get(_RAM, typical_mib), machine.ram_mib)
    gpus = []
    for gpu in machine.gpus:
        if gpu.unified:
            free_mib = ram_free_mib + gpu.set_aside_mib
        elif gpu.backend == "rpc":
            free_mib = int(gpu.vram_mib * _WORKER_FREE_SHARE)
        else:
            free_mib = learnt_mib.get(_pool_of(gpu, machine), _typical_free_mib(gpu, machine))
        gpus.append(replace(gpu, free_mib=min(free_mib, gpu.vram_mib)))
    return replace(machine, ram_free_mib=ram_free_mib, gpus=tuple(gpus), swap_used_mib=0)


def _typical_free_mib(card: Gpu, machine: Machine) -> int:
    """The first card is taken to draw the desktop."""
    if card is not _cards(machine)[0]:
        return card.vram_mib
    desktop_mib = _WINDOWS_DESKTOP_VRAM_MIB if machine.system == "windows" else DESKTOP_VRAM_MIB
    return card.vram_mib - min(desktop_mib, int(card.vram_mib * _DESKTOP_VRAM_SHARE))


def _cards(machine: Machine) -> list[Gpu]:
    return [gpu for gpu in machine.gpus if not gpu.unified and gpu.backend != "rpc"]


def _pool_of(card: Gpu, machine: Machine) -> str:
    """A card's id depends on the engine, so twins are told apart by their order."""
    twins = [gpu.id for gpu in _cards(machine) if gpu.name == card.name]
    return f"{card.name.casefold()} {twins.index(card.id)}"


def _today() -> int:
    return int(time.time() + time.localtime().tm_gmtoff) // _DAY_S
