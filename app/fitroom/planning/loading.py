"""How the weights get into RAM: mapped from the file, or read into memory that is page-locked."""

from typing import NamedTuple

from fitroom.core.units import MIB
from fitroom.planning.devices import keeps_upload_buffer
from fitroom.planning.inputs import Layout, PlanInputs
from fitroom.planning.ledger import WEIGHTS, Ledger

READ_MODES = ("none", "mlock", "dio")
_HEADROOM_MIB = 1024  # for whatever else the user opens
_PAGE_LOCKED_SHARE_ON_WINDOWS = 0.5  # of the RAM. Past that, the engine falls back to plain memory.


class Residence(NamedTuple):
    """The state of the weights in RAM, as far as speed goes."""

    page_locked: bool = False
    paged_mib: int = 0


def ram_left_mib(inputs: PlanInputs, ledger: Ledger) -> int:
    return ledger.spare_ram_mib - _HEADROOM_MIB - inputs.calibration.margin_mib


def load_mode(inputs: PlanInputs, layout: Layout, ledger: Ledger) -> str:
    """Mapping drags the whole file through RAM, but its pages can be dropped and not swapped."""
    if inputs.options.load_mode:
        return inputs.options.load_mode
    if layout.pins_mapping and ledger.verdict.in_memory:
        return "none"
    if ram_left_mib(inputs, ledger) < 0 or not inputs.shape.modelled:
        return "mmap"
    if inputs.calibration.pinning_fails and layout.gpus and layout.uses_ram:
        return "mmap"
    if any(map(keeps_upload_buffer, layout.gpus)):
        return "none"
    shares_ram = any(gpu.unified and not gpu.set_aside_mib for gpu in layout.gpus)
    crowds_ram = inputs.sums.total_bytes / MIB > ledger.spare_ram_mib and not shares_ram
    return "none" if layout.uses_ram or crowds_ram else "mmap"


def residence_of(inputs: PlanInputs, layout: Layout, ledger: Ledger) -> Residence:
    machine = inputs.machine
    most_mib = machine.ram_mib * (
        _PAGE_LOCKED_SHARE_ON_WINDOWS if machine.system == "windows" else 1
    )
    read = load_mode(inputs, layout, ledger) in READ_MODES
    return Residence(read and ledger.ram[WEIGHTS] <= most_mib * MIB, max(-ledger.spare_ram_mib, 0))
