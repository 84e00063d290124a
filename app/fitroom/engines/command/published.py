"""Published results in which another engine is far ahead of llama.cpp.

A result is listed if that engine wrote at least twice as fast on the same file. A smaller lead can
come from the settings of llama.cpp that were compared, which our plans improve on.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from fitroom.core.machine import Machine
from fitroom.core.plan import Verdict
from fitroom.core.server import Launch
from fitroom.models.names import comparable_name

_LEAST_SPLASH_RAM_MIB = 35 * 1024  # It needs 36 GB, of which a system may report a little less.
_LEAST_SPLASH_CHIP = 3


@dataclass(frozen=True)
class _Lead:
    engine: str
    model: str
    suits: Callable[[Machine], bool]
    figures: str
    source: str


def _runs_splash(machine: Machine) -> bool:
    names = (gpu.name for gpu in machine.gpus if gpu.backend == "metal")
    chip = re.search(r"\bM(\d+)\b", " ".join(names))
    is_recent = chip is not None and int(chip[1]) >= _LEAST_SPLASH_CHIP
    return is_recent and machine.ram_mib >= _LEAST_SPLASH_RAM_MIB


_SPLASH = "https://github.com/incoai/splash"
_LEADS = (
    _Lead(
        "Splash",
        "Qwen3.6-35B-A3B",
        _runs_splash,
        "175 tok/s on an M5 Pro, against llama.cpp's 69 without MTP",
        _SPLASH,
    ),
    _Lead(
        "Splash",
        "Qwen3.8-27B",
        _runs_splash,
        "74 tok/s on an M5 Pro, against llama.cpp's 27 with MTP",
        _SPLASH,
    ),
)


def published_lead(launch: Launch) -> str | None:
    """Return a line about a much faster engine for this llama.cpp launch, if one is known."""
    if not launch.engine.traits.tunable or launch.plan.verdict is Verdict.NO:
        return None
    name = comparable_name(launch.model.name)
    for lead in _LEADS:
        if comparable_name(lead.model) in name and lead.suits(launch.machine):
            return (
                f"The engine {lead.engine} may be much faster here: for this model at four bits "
                f"its authors report {lead.figures} ({lead.source}). To compare them, add it "
                "as a command engine."
            )
    return None
