"""Suggests about three models for this machine, each the best at something. It needs no network."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.core.machine import Machine
from fitroom.core.model import Model
from fitroom.core.options import Aim, GivenOptions, LaunchOptions
from fitroom.core.task import Task
from fitroom.core.units import MIB
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.choices import RememberedChoices
from fitroom.fitting.fit import FitRow, best_row, plan_row
from fitroom.launch.request import last_request
from fitroom.launch.resolve import engine_for
from fitroom.models.catalogue import ModelFamily, catalogue_models, family_named
from fitroom.models.find import list_quants
from fitroom.models.geometry import approximate_bits
from fitroom.models.library.collection import list_library
from fitroom.models.library.downloads import DownloadHistory
from fitroom.models.shapes import known_shape
from fitroom.models.starter import STARTER
from fitroom.planning.recommend import FLOOR_BITS

WELL_TPS = 6  # faster than most people read
_USABLE_TPS = {Aim.CHAT: 4, Aim.AGENT: 10}  # an agent writes far more than anyone reads
_GOOD_SHARE = 0.9  # a faster model is "a little less capable" with this share of the main score
_SMALL_SHARE = 0.5  # with a lower share, a model is not worth suggesting for its size alone
_CLEARLY_FASTER = 1.15
_QUICK_TPS = 20
_CARDS = 3
_USUAL_BYTES_PER_SECOND = 12_500_000
_MAX_BITS = 7.0  # more bits cost speed and memory, and add nothing that can be noticed
_MAX_ON_DISK = 8  # at most this many of the models on disk are planned

# The published test that ranks models for each aim, and what it is a test of.
TESTS = {Aim.CHAT: ("GPQA Diamond", "science"), Aim.AGENT: ("LiveCodeBench v6", "coding")}
NOTHING_FITS = "No model of the catalogue fits in the memory that is free. Close other programs."


class PickRole(StrEnum):
    ALL_ROUNDER = "all-rounder"
    FASTEST = "fastest"
    MOST_CAPABLE = "most-capable"
    SMALL = "small"
    ON_DISK = "on-disk"


_HEADINGS = {
    PickRole.ALL_ROUNDER: "Best for most tasks",
    PickRole.FASTEST: "Faster",
    PickRole.MOST_CAPABLE: "Most capable",
    PickRole.SMALL: "Smaller download",
    PickRole.ON_DISK: "Already on this computer",
}


@dataclass(frozen=True)
class FittingFamily:
    """A model family of the catalogue, with its quants that fit in memory."""

    family: ModelFamily
    rows: tuple[FitRow, ...]

    def best_at(self, least_tps: float) -> FitRow | None:
        """Return the best quant that is at least this fast, preferring one that is on disk."""
        rows = [row for row in self.rows if row.tps >= least_tps]
        return best_row([row for row in rows if row.model.path] or rows)


@dataclass(frozen=True)
class Pick:
    role: PickRole
    family: ModelFamily
    row: FitRow
    why: str

    @property
    def heading(self) -> str:
        return _HEADINGS[self.role]


@dataclass(frozen=True)
class Suggestions:
    machine: Machine
    aim: Aim
    picks: tuple[Pick, ...]  # those on disk first
    bytes_per_second: float  # the speed of the last download, or 0

    def score(self, pick: Pick) -> float | None:
        return pick.family.scores.get(TESTS[self.aim][0])

    def download_words(self, pick: Pick) -> str:
        size_bytes = pick.row.model.size_bytes
        if pick.row.model.path:
            return f"{units.file_size(size_bytes)}, on this computer"
        seconds = size_bytes / (self.bytes_per_second or _USUAL_BYTES_PER_SECOND)
        return f"{units.file_size(size_bytes)}, about {units.duration(max(seconds, 1))}"

    @property
    def small_print(self) -> str:
        test, subject = TESTS[self.aim]
        rate = self.bytes_per_second or _USUAL_BYTES_PER_SECOND
        basis = ", as in your last download" if self.bytes_per_second else ""
        return (
            f"Test scores are published results of {test}, a {subject} test. "
            f"~ marks an estimate. Download times assume {rate * 8 / 1e6:.0f} Mbit/s{basis}."
        )


def suggest(snapshot: Snapshot, given: GivenOptions, task: Task) -> Suggestions:
    """Suggest models for the machine and the aim, with those on disk first."""
    aim = given.get("aim", Aim.CHAT)
    machine = snapshot.machine(engine_for(snapshot, LaunchOptions(), task), task)
    found, on_disk = _candidates(snapshot, machine, given, task)
    picks = list(_picks(found, aim))
    if on_disk and all(pick.row.model.path != on_disk[0].model.path for pick in picks):
        name = on_disk[0].model.name
        family = family_named(name) or ModelFamily(name)
        picks.insert(0, Pick(PickRole.ON_DISK, family, on_disk[0], "It needs no download."))
    picks.sort(key=lambda pick: not pick.row.model.path)
    history = snapshot.workspace.settings.read(DownloadHistory)
    return Suggestions(machine, aim, tuple(picks), max(history.bytes_per_second, 0))


def _candidates(
    snapshot: Snapshot, machine: Machine, given: GivenOptions, task: Task
) -> tuple[list[FittingFamily], list[FitRow]]:
    """Return the catalogue's families and the models on disk that could be suggested.

    The families start with the headline model, and the models on disk with the one that ran last.
    """
    workspace = snapshot.workspace
    quiet = Task(task.cancel)
    if snapshot.described:
        choices = RememberedChoices()
    else:
        choices = workspace.settings.read(RememberedChoices)
    memory_bytes = (machine.ram_mib + sum(gpu.vram_mib for gpu in machine.gpus)) * MIB

    def fitting(models: list[Model]) -> Iterator[FitRow]:
        for model in models:
            task.cancel.check()
            shape = None
            with suppress(FitroomError):  # the Library says what is wrong with a file
                if model.size_bytes < memory_bytes:
                    shape = known_shape(workspace, model)
            if shape and shape.purpose == "chat":
                row = plan_row(snapshot, model, shape, choices.under(model.ref, given), quiet)
                if row.plan and row.plan.verdict.in_memory and row.tps:
                    yield row

    on_disk = [] if snapshot.described else list(fitting(_on_disk(snapshot, quiet)))
    found = []
    for family, (source, *_) in catalogue_models():
        if family.good_at:
            listed = list_quants(workspace, source.ref, quiet, online=False).models
            sound = [m for m in listed if FLOOR_BITS <= (approximate_bits(m) or 0) <= _MAX_BITS]
            here = [row for row in on_disk if family_named(row.model.name) is family]
            others = [row for row in fitting(sound) if row.quality and not row.quality.warning]
            found.append(FittingFamily(family, (*here, *others)))
    return found, on_disk


def _on_disk(snapshot: Snapshot, task: Task) -> list[Model]:
    last = last_request(snapshot.workspace)
    entries = list_library(snapshot.workspace, task).entries
    models = [e.model for e in entries if e.status == "ready" and e.model.ref != STARTER.ref]
    models.sort(
        key=lambda m: (not last or m.ref != last.ref, not family_named(m.name), -m.size_bytes)
    )
    return models[:_MAX_ON_DISK]


def _picks(found: list[FittingFamily], aim: Aim) -> Iterator[Pick]:
    def score(family: ModelFamily) -> float:
        return family.scores.get(TESTS[aim][0], 0)

    def running_at(tps: float) -> list[tuple[ModelFamily, FitRow]]:
        """List the models that reach a speed, by score and then in the catalogue's order."""
        ranked = sorted(found, key=lambda candidate: -score(candidate.family))
        pairs = ((each.family, each.best_at(tps)) for each in ranked)
        return [(family, row) for family, row in pairs if row]

    # Models that score above the headline model are much slower, so they get a card of their own.
    well = [pair for pair in running_at(WELL_TPS) if score(pair[0]) <= score(found[0].family)]
    why = "The best mix of speed and ability on this computer."
    if not well:
        well = sorted(running_at(0), key=lambda pair: -pair[1].tps)[:1]
        why = "Every model is slow on this computer. This one is the fastest."
    if not well:
        return
    family, best = well[0]
    others = well[1:]
    picks = [Pick(PickRole.ALL_ROUNDER, family, best, why)]

    faster = [pair for pair in others if pair[1].tps > best.tps * _CLEARLY_FASTER]
    good = [pair for pair in faster if score(pair[0]) >= score(family) * _GOOD_SHARE > 0]
    # A much weaker model is worth its speed only where the all-rounder is not quick.
    choice = good
    if not good and best.tps < _QUICK_TPS:
        choice = faster[:1]
    if choice:
        theirs, row = max(choice, key=lambda pair: pair[1].tps)
        cost = "a little less capable" if good else "less capable"
        why = f"{row.tps / best.tps:.1f} times as fast as {family.title}, and {cost}."
        picks.append(Pick(PickRole.FASTEST, theirs, row, why))

    usable = running_at(_USABLE_TPS[aim])
    if usable and score(usable[0][0]) > score(family):
        theirs, row = usable[0]
        if row.tps < WELL_TPS:
            row = next((quick for its, quick in running_at(WELL_TPS) if its is theirs), row)
        better = "scores higher" if score(family) else "is a larger model"
        why = f"It {better} than {family.title}{_slowdown_words(best, row)}."
        picks.append(Pick(PickRole.MOST_CAPABLE, theirs, row, why))

    taken = [pick.family for pick in picks]
    smallest = min(pick.row.model.size_bytes for pick in picks)
    for theirs, row in others:
        is_worthy = theirs not in taken and score(theirs) >= score(family) * _SMALL_SHARE
        if len(picks) < _CARDS and is_worthy and row.model.size_bytes < smallest / 2:
            why = "A much smaller download, which leaves more memory for other programs."
            picks.append(Pick(PickRole.SMALL, theirs, row, why))
            break
    yield from picks


def _slowdown_words(best: FitRow, row: FitRow) -> str:
    ratio = best.tps / row.tps
    is_slower = row.tps < best.tps * 0.9
    return f", but takes {ratio:.1f} times as long to write" if is_slower else ""
