"""How fast weights travel from RAM to a card."""

import functools
import re

from fitroom.core.machine import Gpu
from fitroom.planning.devices import is_for_laptops, ram_gbps
from fitroom.planning.inputs import PlanInputs
from fitroom.planning.speed_constants import Constants

_LANE_BYTES_PER_S = 0.985e9  # of PCIe 3. Each generation doubles it.
# Where the scan cannot see the link: the card's own, in a slot of PCIe 4 at best.
_PCIE_3_CARDS = r"GTX|RTX 20\d\d|Tesla|Quadro|Titan|\bRX [45]\d0\b|Vega"
_NARROW_CARDS = (
    (r"\bRX 6[45]00", 4),
    (r"RTX (3050|4060|50[56]0)|\bRX (55|66|76)\d\d|\b(A3\d0|B5\d0)\b", 8),
)


def link_of(gpu: Gpu) -> tuple[int, int]:
    """Its PCIe generation and lanes."""
    generation, lanes = _usual_link(gpu.name)
    return gpu.pcie_generation or generation, gpu.pcie_width or gpu.pcie_max_width or lanes


def link_bytes_per_s(gpu: Gpu) -> float:
    """Return the rated speed of its link."""
    generation, lanes = link_of(gpu)
    return _LANE_BYTES_PER_S * 2.0 ** (min(generation, 7) - 3) * lanes


@functools.lru_cache(maxsize=256)
def _usual_link(name: str) -> tuple[int, int]:
    narrow = (lanes for pattern, lanes in _NARROW_CARDS if re.search(pattern, name, re.I))
    return 3 if re.search(_PCIE_3_CARDS, name, re.I) else 4, next(
        narrow, 8 if is_for_laptops(name) else 16
    )


def upload_bytes_per_s(inputs: PlanInputs, gpu: Gpu, page_locked: bool, known: Constants) -> float:
    """Return how fast weights reach the GPU from RAM.

    From RAM that is not page-locked, one thread of the driver first copies them to RAM that is.
    """
    link = link_bytes_per_s(gpu) * known.link_efficiency
    efficiency = known.ram_efficiency if page_locked else known.copy_efficiency
    from_ram = ram_gbps(inputs.machine) * 1e9 * efficiency
    return from_ram if gpu.unified else min(link, from_ram)
