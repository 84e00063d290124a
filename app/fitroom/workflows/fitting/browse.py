"""What the Models page asks for beyond the table: a quick first look, and one row in depth."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

from fitroom.backends.llama_cpp.backend import plan_argv
from fitroom.backends.llama_cpp.selection import current_engine
from fitroom.domain.errors import FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Repository
from fitroom.domain.options import LaunchOptions
from fitroom.domain.task import Task
from fitroom.hardware.machine import scan
from fitroom.hardware.machine_file import presets
from fitroom.launch.request import last_request
from fitroom.models.catalogue import catalogue, mtp_advice
from fitroom.planning.planner import longest_context
from fitroom.planning.recommend import Picks, bottlenecks
from fitroom.storage.workspace import Workspace
from fitroom.workflows.fitting.fit import FitInputs, FitRow, FitTable, fit_table, open_fitting
from fitroom.workflows.runtime import Runtime

_WHY = {
    "recommended": "★ {}",
    "fastest": "The fastest quant that fits.",
    "finest": "The highest quality that fits.",
}


@dataclass(frozen=True)
class BrowseSettings:
    SECTION: ClassVar[str] = "browse"
    source: str = ""  # what the page showed last


@dataclass(frozen=True)
class Opening:
    catalogue: tuple[Repository, ...]
    presets: dict[str, tuple[str, Machine]]
    source: str
    newcomer: bool  # has never run a model


@dataclass(frozen=True)
class RowDetails:
    longest_context: int
    argv: tuple[str, ...]
    advice: tuple[str, ...]


@dataclass(frozen=True)
class View:
    fitting: FitInputs
    table: FitTable
    tags: tuple[str, ...]  # for each row: recommended, fastest, finest or nothing
    row: FitRow | None
    details: RowDetails | None
    why: str


def opening(workspace: Workspace) -> Opening:
    source = workspace.settings.read(BrowseSettings).source or catalogue()[0].ref
    return Opening(catalogue(), presets(), source, last_request(workspace) is None)


def browse(
    runtime: Runtime,
    source: str,
    what_if: Machine | None,
    online: bool,
    publish: Callable[[FitInputs], None],
    task: Task,
) -> None:
    """Publish what is known without the network first, and then what the hub adds."""
    workspace, options, machine = runtime.workspace, LaunchOptions(), what_if
    discount = runtime.server.discount
    if machine is None:
        engine = current_engine(workspace, options, task)
        machine = discount(scan(workspace, task, engine))
        runtime.gauges.show_gpus(machine.gpus)

    def fit(online: bool) -> None:
        open_fitting(
            workspace, source, options, task, machine, online, publish, bool(what_if), discount
        )

    if online:
        with suppress(FitroomError):  # the second look fails too, unless the hub knows better
            fit(online=False)
    fit(online)
    if online:
        with suppress(OSError):
            workspace.settings.update(BrowseSettings, source=source)


def view_of(fitting: FitInputs, options: LaunchOptions, picked: str) -> View:
    """The table, with the picked row in depth; by default the one that was named or is best."""
    table = fit_table(fitting, options)
    rows = {row.model.ref: row for row in table.rows}
    candidates = (picked, fitting.repository.chosen, table.picks.best, *rows)
    row = next((rows[ref] for ref in candidates if ref and ref in rows), None)
    tags = tuple(_tag(table.picks, ref) for ref in rows)
    if row is None:
        return View(fitting, table, tags, None, None, "")
    why = _WHY.get(_tag(table.picks, row.model.ref), "").format(table.picks.reason)
    return View(fitting, table, tags, row, _details(fitting, row, options), why)


def _tag(picks: Picks, ref: str) -> str:
    named = {"recommended": picks.best, "fastest": picks.fastest, "finest": picks.finest}
    return next((tag for tag, pick in named.items() if pick == ref), "")


def _details(fitting: FitInputs, row: FitRow, options: LaunchOptions) -> RowDetails | None:
    if row.shape is None or row.plan is None:
        return None
    setup, options = fitting.setup_for(row.model), fitting.options_for(row.model, options)
    advice = (
        row.quality.warning if row.quality else None,
        None if row.shape.mtp_layers else mtp_advice(row.model),
        *bottlenecks(setup.machine, row.plan),
    )
    return RowDetails(
        longest_context(setup.machine, row.shape, options, setup.capabilities, setup.calibration),
        tuple(plan_argv(row.model, options, setup.engine, row.plan)),
        tuple(filter(None, advice)),
    )
