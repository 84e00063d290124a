"""The models that could be suggested, each with its quants that fit. It needs no network."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from fitroom.core.errors import FitroomError
from fitroom.core.machine import Machine
from fitroom.core.model import Model
from fitroom.core.options import GivenOptions
from fitroom.core.task import Task
from fitroom.core.units import MIB
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.choices import RememberedChoices
from fitroom.fitting.fit import FitRow, best_row, plan_row
from fitroom.launch.request import last_request
from fitroom.models.catalogue import ModelFamily, catalogue_models, family_named
from fitroom.models.find import list_quants
from fitroom.models.geometry import approximate_bits
from fitroom.models.library.collection import list_library
from fitroom.models.shapes import known_shape
from fitroom.models.starter import STARTER
from fitroom.planning.recommend import FLOOR_BITS

_MOST_BITS = 7.0  # more costs speed and memory, and adds nothing that can be noticed
_MOST_ON_DISK = 8  # that are planned


@dataclass(frozen=True)
class FittingFamily:
    family: ModelFamily
    rows: tuple[FitRow, ...]  # all fit in memory

    def best_at(self, least_tps: float) -> FitRow | None:
        """Of the quants that are that fast, one on disk if there is one."""
        rows = [row for row in self.rows if row.tps >= least_tps]
        return best_row([row for row in rows if row.model.path] or rows)


def candidates(
    snapshot: Snapshot, machine: Machine, given: GivenOptions, task: Task
) -> tuple[list[FittingFamily], list[FitRow]]:
    """The catalogue's, the headline model first; and what is on disk, the last one run first."""
    workspace = snapshot.workspace
    quiet = Task(task.cancel)
    choices = (
        RememberedChoices() if snapshot.described else workspace.settings.read(RememberedChoices)
    )
    memory_bytes = (machine.ram_mib + sum(gpu.vram_mib for gpu in machine.gpus)) * MIB

    def fitting(models: list[Model]) -> Iterator[FitRow]:
        for model in models:
            task.cancel.check()
            shape = None
            with suppress(FitroomError):  # the Library says what is wrong with a file
                shape = known_shape(workspace, model) if model.size_bytes < memory_bytes else None
            if shape and shape.purpose == "chat":
                row = plan_row(snapshot, model, shape, choices.under(model.ref, given), quiet)
                if row.plan and row.plan.verdict.in_memory and row.tps:
                    yield row

    on_disk = [] if snapshot.described else list(fitting(_on_disk(snapshot, quiet)))
    found = []
    for family, (source, *_) in catalogue_models():
        if family.good_at:
            listed = list_quants(workspace, source.ref, quiet, online=False).models
            sound = [m for m in listed if FLOOR_BITS <= (approximate_bits(m) or 0) <= _MOST_BITS]
            here = [row for row in on_disk if family_named(row.model.name) is family]
            rows = (
                *here,
                *(row for row in fitting(sound) if row.quality and not row.quality.warning),
            )
            found.append(FittingFamily(family, rows))
    return found, on_disk


def _on_disk(snapshot: Snapshot, task: Task) -> list[Model]:
    last = last_request(snapshot.workspace)
    entries = list_library(snapshot.workspace, task).entries
    models = [e.model for e in entries if e.status == "ready" and e.model.ref != STARTER.ref]
    models.sort(
        key=lambda m: (not last or m.ref != last.ref, not family_named(m.name), -m.size_bytes)
    )
    return models[:_MOST_ON_DISK]
