"""Remembers what was recommended and on what basis, so that a change can be explained."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from fitroom.core.calibration import Calibration
from fitroom.core.engine import Engine
from fitroom.core.machine import Machine
from fitroom.planning.identity import digest, machine_key
from fitroom.storage.database import unless_full
from fitroom.storage.workspace import Workspace

_EXPLAINED_FOR_S = 14 * 86_400
# The parts of a basis, with how a change in each is explained.
_CAUSES = {
    "hardware": "this computer's hardware has changed",
    "engine": "the engine has changed",
    "measurements": "the measurements of this computer have changed",
    "memory": "this computer usually has a different amount of memory free now",
    "bandwidth": "the speed of the memory was measured again",
    "files": "more is known about the model's files now",
}
_SWEEPING = ("hardware", "engine")  # A change in one of these changes the other parts too.
_OTHER_CAUSE = "Fitroom's estimates or settings have changed"


@dataclass(frozen=True)
class LastPick:
    name: str = ""
    basis: dict[str, str] = field(default_factory=dict)
    change: str = ""  # why it took another's place
    changed_at: float = 0.0

    @property
    def recent_change(self) -> str:
        return self.change if time.time() - self.changed_at < _EXPLAINED_FOR_S else ""


def basis_of(
    usual: Machine, engine: Engine, calibration: Calibration, files: object = None
) -> dict[str, str]:
    """Return a digest of each thing that a pick depends on."""
    refusals = sorted(calibration.cache_refused), calibration.pinning_fails, calibration.margin_mib
    return {
        "hardware": digest(machine_key(usual), usual.system),
        "engine": digest(engine.server, engine.capabilities.build),
        "measurements": digest(calibration.observations, calibration.corrections, refusals),
        "memory": digest(usual.ram_free_mib, [gpu.free_mib for gpu in usual.gpus]),
        "bandwidth": digest(usual.ram_gbps, [(gpu.gbps, gpu.pcie_width) for gpu in usual.gpus]),
        "files": digest(files),
    }


def last_pick(workspace: Workspace, subject: str) -> LastPick:
    """Return what was recommended last. It has no name if nothing was."""
    for row in workspace.database.execute("SELECT value FROM picks WHERE subject = ?", (subject,)):
        with suppress(msgspec.DecodeError):  # It is another version's, so the pick is made anew.
            return msgspec.json.decode(row["value"], type=LastPick)
    return LastPick()


def keep_pick(
    workspace: Workspace, subject: str, last: LastPick, name: str, basis: dict[str, str], cause: str
) -> LastPick:
    """Store a pick and return it. A change is explained by `cause`, or else by the basis."""
    kept = replace(last, name=name, basis=basis)
    if last.name and last.name != name:
        change = f"It replaces {last.name}, because {cause or _cause(last.basis, basis)}."
        kept = replace(kept, change=change, changed_at=time.time())
    if kept != last:
        with unless_full(), workspace.database.transaction() as connection:
            value = msgspec.json.encode(kept).decode()
            connection.execute("INSERT OR REPLACE INTO picks VALUES (?, ?)", (subject, value))
    return kept


def _cause(before: dict[str, str], now: dict[str, str]) -> str:
    changed = [part for part in _CAUSES if before.get(part) != now[part]]
    if changed and changed[0] in _SWEEPING:
        return _CAUSES[changed[0]]
    return ", and ".join(_CAUSES[part] for part in changed) or _OTHER_CAUSE
