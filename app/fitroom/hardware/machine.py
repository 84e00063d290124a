"""The machine to plan for: this one as it is now, or one that is only described."""

import json
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fitroom.core.engine import Engine
from fitroom.core.errors import FitroomError
from fitroom.core.machine import Machine
from fitroom.core.task import Progress, Task
from fitroom.core.units import MIB
from fitroom.hardware.bandwidth import measure_ram_gbps
from fitroom.hardware.machine_file import presets, read_machine
from fitroom.hardware.other_load import is_load_ignored
from fitroom.hardware.scan import scan_hardware
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace

_ROUGH = (
    "The RAM was measured while the computer was busy or on battery, so speeds are rough. "
    "It will be measured again in a few minutes."
)
_BANDWIDTH_LASTS_SECONDS = {True: 7 * 24 * 3600, False: 600}  # by whether it was undisturbed


def scan(
    workspace: Workspace, task: Task, engine: Engine | None = None, measure: bool = False
) -> Machine:
    """`measure` probes the RAM even if a recent figure is remembered."""
    machine = scan_hardware(engine.capabilities.gpus if engine else None)
    task.cancel.check()
    ram_gbps, is_sure = _ram_gbps(workspace, machine, task, measure)
    return replace(
        machine,
        ram_gbps=ram_gbps,
        notes=machine.notes + (_ROUGH,) * (not is_sure and not is_load_ignored()),
        disk_free_mib=_disk_free_mib(workspace.models_folder()),
    )


def load_machine(file_or_preset: Path | str) -> Machine:
    path = Path(file_or_preset)
    known = presets()
    if path.exists():
        return read_machine(path)
    name = str(file_or_preset).lower()
    if name in known:
        return known[name][1]
    message = f"There is no machine file {path}. The presets are {', '.join(known)}."
    raise FitroomError("bad_machine_file", message)


def _ram_gbps(
    workspace: Workspace, machine: Machine, task: Task, measure: bool
) -> tuple[float, bool]:
    """The best recent reading: other work can only lower one, and plans should not flicker.

    And whether it was undisturbed.
    """
    path = workspace.cache / "bandwidth.json"
    hardware = f"{machine.cpu.name} {machine.cpu.cores} {round(machine.ram_mib / 1024)}"
    best = 0.0
    until = 0.0
    marks = []
    with suppress(OSError, ValueError, TypeError, KeyError):
        best, until, *marks = map(float, json.loads(path.read_bytes())[hardware])
    if until < time.time():
        best = 0.0
    if best and not measure:
        return best, all(marks)
    task.report(Progress("Measuring the speed of the memory"))
    reading, undisturbed = measure_ram_gbps(machine.cpu.cores, machine.ram_free_mib)
    if (undisturbed, reading) > (bool(best) and all(marks), best):
        until = time.time() + _BANDWIDTH_LASTS_SECONDS[undisturbed]
        with suppress(OSError):  # a full disk does not stop a scan
            write_atomically(path, json.dumps({hardware: (reading, until, undisturbed)}).encode())
        return reading, undisturbed
    return best, all(marks)


def _disk_free_mib(folder: Path) -> int | None:
    for place in (folder, *folder.parents):
        with suppress(OSError):
            return shutil.disk_usage(place).free // MIB
    return None
