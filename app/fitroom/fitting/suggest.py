"""What to run on this machine: about three models, each the best at something."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from fitroom.core import units
from fitroom.core.machine import Machine
from fitroom.core.options import Aim, GivenOptions, LaunchOptions
from fitroom.core.task import Task
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.candidates import FittingFamily, candidates
from fitroom.fitting.fit import FitRow
from fitroom.launch.resolve import engine_for
from fitroom.models.catalogue import ModelFamily, family_named
from fitroom.models.library.downloads import DownloadHistory

WELL_TPS = 6  # faster than most people read
_USABLE_TPS = {Aim.CHAT: 4, Aim.AGENT: 10}  # an agent writes far more than anyone reads
_GOOD_SHARE = 0.9  # of the all-rounder's score
_SMALL_SHARE = 0.5  # of it too: a weaker model is not worth a card for its size alone
_CLEARLY_FASTER = 1.15
_QUICK_TPS = 20
_CARDS = 3
_USUAL_BYTES_PER_SECOND = 12_500_000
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
    bytes_per_second: float  # of the last download, or 0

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
        basis = ", as in your last download" * bool(self.bytes_per_second)
        return (
            f"Test scores are published results of {test}, a {subject} test. "
            f"~ marks an estimate. Download times assume {rate * 8 / 1e6:.0f} Mbit/s{basis}."
        )


def suggest(snapshot: Snapshot, given: GivenOptions, task: Task) -> Suggestions:
    aim = given.get("aim", Aim.CHAT)
    machine = snapshot.machine(engine_for(snapshot, LaunchOptions(), task), task)
    found, on_disk = candidates(snapshot, machine, given, task)
    picks = list(_picks(found, aim))
    if on_disk and all(pick.row.model.path != on_disk[0].model.path for pick in picks):
        name = on_disk[0].model.name
        family = family_named(name) or ModelFamily(name)
        picks.insert(0, Pick(PickRole.ON_DISK, family, on_disk[0], "It needs no download."))
    picks.sort(key=lambda pick: not pick.row.model.path)
    history = snapshot.workspace.settings.read(DownloadHistory)
    return Suggestions(machine, aim, tuple(picks), max(history.bytes_per_second, 0))


def _picks(found: list[FittingFamily], aim: Aim) -> Iterator[Pick]:
    def score(family: ModelFamily) -> float:
        return family.scores.get(TESTS[aim][0], 0)

    def running_at(tps: float) -> list[tuple[ModelFamily, FitRow]]:
        """The highest score first. Without one, the catalogue's order holds."""
        ranked = sorted(found, key=lambda candidate: -score(candidate.family))
        return [(each.family, row) for each in ranked if (row := each.best_at(tps))]

    # Models that score above the headline model are much slower, so they get a card of their own.
    well = [pair for pair in running_at(WELL_TPS) if score(pair[0]) <= score(found[0].family)]
    why = "The best mix of speed and ability on this computer."
    if not well:
        well = sorted(running_at(0), key=lambda pair: -pair[1].tps)[:1]
        why = "Every model is slow on this computer. This one is the fastest."
    if not well:
        return
    (family, best), *others = well
    picks = [Pick(PickRole.ALL_ROUNDER, family, best, why)]

    faster = [pair for pair in others if pair[1].tps > best.tps * _CLEARLY_FASTER]
    good = [pair for pair in faster if score(pair[0]) >= score(family) * _GOOD_SHARE > 0]
    # A much weaker model is worth its speed only where the all-rounder is not quick.
    choice = good or faster[: int(best.tps < _QUICK_TPS)]
    if choice:
        theirs, row = max(choice, key=lambda pair: pair[1].tps)
        cost = "a little less capable" if good else "less capable"
        why = f"{row.tps / best.tps:.1f} times as fast as {family.title}, and {cost}."
        picks.append(Pick(PickRole.FASTEST, theirs, row, why))

    for theirs, row in running_at(_USABLE_TPS[aim])[:1]:
        if score(theirs) > score(family):
            if row.tps < WELL_TPS:
                row = next((quick for its, quick in running_at(WELL_TPS) if its is theirs), row)
            slower = f", but takes {best.tps / row.tps:.1f} times as long to write" * (
                row.tps < best.tps * 0.9
            )
            better = "scores higher" if score(family) else "is a larger model"
            why = f"It {better} than {family.title}{slower}."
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
