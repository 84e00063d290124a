"""Every quant of a repository against one machine: what the Models page and `fit` show.

`open_fitting` does all the reading, so that `fit_table` can follow a slider.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace

from fitroom.backends.llama_cpp.backend import with_defaults
from fitroom.backends.llama_cpp.calibration import load_calibration
from fitroom.backends.llama_cpp.raw_flags import absorb_flags
from fitroom.backends.llama_cpp.selection import current_engine
from fitroom.backends.names import engine_kind
from fitroom.domain.calibration import Calibration
from fitroom.domain.engine import Capabilities, Engine, Kind
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.model import Model, Repository
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan
from fitroom.domain.shape import Shape
from fitroom.domain.task import Progress, Task
from fitroom.hardware.machine import scan
from fitroom.launch.profiles import resolve_options
from fitroom.library.find import list_quants
from fitroom.library.shapes import UNREACHABLE, can_be_read, exact_shape, known_shape
from fitroom.measuring.hollow_folder import sweep
from fitroom.models.catalogue import catalogue
from fitroom.models.geometry import approximate_shape
from fitroom.planning.planner import plan
from fitroom.planning.recommend import Picks, Quality, quality, recommend
from fitroom.profiles.profile import overlay
from fitroom.storage.workspace import Workspace

_READERS = 4
_UNREAD = "Its header has not been read yet."


@dataclass(frozen=True)
class Setup:
    """An engine, the machine as that engine sees it, and what has been learnt of the two."""

    engine: Engine | None
    machine: Machine
    calibration: Calibration

    @property
    def capabilities(self) -> Capabilities:
        return self.engine.capabilities if self.engine else Capabilities()


@dataclass(frozen=True)
class FitInputs:
    repository: Repository
    shapes: Mapping[str, Shape]  # by model ref; a model without one may have a problem
    usual: Setup
    saved: LaunchOptions  # the settings, beneath whatever is asked
    profiles: Mapping[str, LaunchOptions] = field(default_factory=dict)  # defaults, by model ref
    setups: Mapping[str, Setup] = field(default_factory=dict)  # where a profile has its own
    problems: Mapping[str, FitroomError] = field(default_factory=dict)  # by model ref
    dense_models: tuple[tuple[Repository, Model, Shape], ...] = ()  # the catalogue's

    @property
    def machine(self) -> Machine:
        return self.usual.machine

    @property
    def notes(self) -> tuple[str, ...]:
        """The listing's, and why some rows stay approximate."""
        causes = [error.message for ref, error in self.problems.items() if ref in self.shapes]
        why = [f"{cause} Rows whose header was not read are approximate." for cause in causes[:1]]
        return (*self.repository.notes, *why)

    def require_a_plan(self) -> None:
        """When no quant could be read, the first one's problem is everybody's."""
        if self.problems and not self.shapes:
            raise next(iter(self.problems.values()))

    def setup_for(self, model: Model) -> Setup:
        return self.setups.get(model.ref, self.usual)

    def options_for(self, model: Model, options: LaunchOptions) -> LaunchOptions:
        """What a launch of this model would ask for."""
        return overlay(overlay(self.saved, self.profiles.get(model.ref, LaunchOptions())), options)


@dataclass(frozen=True)
class FitRow:
    model: Model
    shape: Shape | None
    plan: Plan | None
    quality: Quality | None
    problem: str = ""  # why there is no plan


@dataclass(frozen=True)
class Smaller:
    repository: Repository
    row: FitRow


@dataclass(frozen=True)
class FitTable:
    rows: tuple[FitRow, ...]
    picks: Picks
    smaller: Smaller | None = None  # a dense model that fits, when nothing here does


def open_fitting(
    workspace: Workspace,
    source: str,
    options: LaunchOptions,
    task: Task,
    machine: Machine | None = None,
    online: bool = True,
    on_update: Callable[[FitInputs], None] | None = None,
    what_if: bool = False,
    discount: Callable[[Machine], Machine] = lambda machine: machine,
) -> FitInputs:
    """`on_update` gets what is known at once, and again as each header arrives.

    `what_if` says that `machine` is not this one, so its engine and profiles do not apply.
    `discount` gives back what our own server holds, wherever this has to scan.
    """
    sweep(workspace)
    if engine_kind(workspace, options.engine) is not Kind.LLAMA_CPP:
        task.tell("This table is for llama.cpp. `fitroom plan` can plan for other engines.")
    repository = list_quants(workspace, source, task, online=online)
    engine = None if what_if and not options.engine else current_engine(workspace, options, task)

    def setup(engine: Engine | None, machine: Machine | None = None) -> Setup:
        machine = machine or discount(scan(workspace, task, engine))
        return Setup(engine, machine, load_calibration(workspace, machine, engine))

    saved = with_defaults(workspace, LaunchOptions())
    fitting = FitInputs(repository, {}, setup(engine, machine), saved, dense_models=_dense_models())
    for model in repository.models:
        task.cancel.check()
        fitting = _learn(fitting, model, _attempt(known_shape, workspace, model))
    for model in () if what_if else repository.models:
        if model.path and model.ref in fitting.shapes:
            fitting = _with_profile(workspace, fitting, model, options, setup, task)
    publish = on_update or (lambda _: None)
    publish(fitting)
    # A hub that could not list the files will not serve them either.
    unread = _unread(fitting) if online and repository.live else []
    for model, outcome in _read_headers(workspace, unread, task):
        fitting = _learn(fitting, model, outcome)
        publish(fitting)
    return fitting


def fit_table(fitting: FitInputs, options: LaunchOptions) -> FitTable:
    options = absorb_flags(options)
    rows = tuple(
        _row(fitting, model, fitting.shapes.get(model.ref), options)
        for model in fitting.repository.models
    )
    planned = _planned(rows)
    nothing_fits = planned and not any(plan.verdict.in_memory for _, _, plan in planned)
    return FitTable(rows, recommend(planned), _smaller(fitting, options) if nothing_fits else None)


def _row(fitting: FitInputs, model: Model, shape: Shape | None, options: LaunchOptions) -> FitRow:
    if shape is None:
        problem = fitting.problems.get(model.ref)
        return FitRow(model, None, None, None, problem.message if problem else _UNREAD)
    setup, options = fitting.setup_for(model), fitting.options_for(model, options)
    planned = plan(setup.machine, shape, options, setup.capabilities, setup.calibration)
    return FitRow(model, shape, planned, quality(model, shape))


def _planned(rows: Sequence[FitRow]) -> list[tuple[Model, Shape, Plan]]:
    return [(row.model, row.shape, row.plan) for row in rows if row.shape and row.plan]


def _smaller(fitting: FitInputs, options: LaunchOptions) -> Smaller | None:
    for repository, model, shape in fitting.dense_models:
        row = _row(fitting, model, shape, options)
        if row.plan and row.plan.verdict.in_memory:
            return Smaller(repository, row)
    return None


@functools.cache
def _dense_models() -> tuple[tuple[Repository, Model, Shape], ...]:
    """For each size of dense model, the smallest quant that needs no warning; the largest first."""
    listed = [(repository, model) for repository in catalogue() for model in repository.models]
    found, settled = [], {"starter"}  # which is only for checking that everything works
    for repository, model in sorted(listed, key=lambda pair: pair[1].size_bytes):
        if not model.geometry or model.geometry in settled:
            continue
        shape = approximate_shape(model)
        if shape and (shape.expert_count or not quality(model, shape).warning):
            settled.add(model.geometry)
            found.append((repository, model, shape))
    return tuple(entry for entry in reversed(found) if not entry[2].expert_count)


def _with_profile(
    workspace: Workspace,
    fitting: FitInputs,
    model: Model,
    asked: LaunchOptions,
    setup: Callable[[Engine | None], Setup],
    task: Task,
) -> FitInputs:
    """A launch starts from the default profile, on the engine that it names, so its row does."""
    quiet, setups = Task(task.cancel), dict(fitting.setups)
    try:
        profile = resolve_options(workspace, model, fitting.machine, LaunchOptions(), None, quiet)
        options = overlay(profile, asked)
        if (options.engine, options.rpc) != (asked.engine, asked.rpc):
            setups[model.ref] = setup(current_engine(workspace, options, quiet))
    except FitroomError as error:
        task.cancel.check()
        task.tell(f"{model.quant} is shown without its profile. {error.message}")
        return fitting
    return replace(fitting, profiles={**fitting.profiles, model.ref: profile}, setups=setups)


def _unread(fitting: FitInputs) -> list[Model]:
    return [
        model
        for model in fitting.repository.models
        if can_be_read(model)
        and model.ref not in fitting.problems
        and (model.ref not in fitting.shapes or fitting.shapes[model.ref].approximate)
    ]


def _attempt(read: Callable[..., Shape | None], *arguments: object) -> Shape | FitroomError | None:
    """One bad file spoils its own row, and not the table."""
    try:
        return read(*arguments)
    except Cancelled:
        raise
    except FitroomError as error:
        return error


def _read_headers(
    workspace: Workspace, models: Sequence[Model], task: Task
) -> Iterator[tuple[Model, Shape | FitroomError | None]]:
    stopped: list[FitroomError] = []  # what would happen to every further request

    def read(model: Model) -> tuple[Model, Shape | FitroomError | None]:
        task.cancel.check()
        outcome = stopped[0] if stopped else _attempt(exact_shape, workspace, model, task)
        if isinstance(outcome, FitroomError) and outcome.code in UNREACHABLE:
            stopped.append(outcome)
        return model, outcome

    if not models:
        return
    task.report(Progress("Reading the quants' headers", 0, len(models)))
    yield read(models[0])  # alone: the others jump over the vocabulary that it has read
    with ThreadPoolExecutor(_READERS, "fitroom-headers") as readers:
        reading = [readers.submit(read, model) for model in models[1:]]
        for count, done in enumerate(as_completed(reading), 2):
            task.report(Progress("Reading the quants' headers", count, len(models)))
            yield done.result()


def _learn(fitting: FitInputs, model: Model, outcome: Shape | FitroomError | None) -> FitInputs:
    if outcome is None:
        return fitting
    if isinstance(outcome, Shape):
        return replace(fitting, shapes={**fitting.shapes, model.ref: outcome})
    shapes = dict(fitting.shapes)
    if outcome.code not in UNREACHABLE:
        shapes.pop(model.ref, None)  # the catalogue's estimate would hide a real fault
    return replace(fitting, shapes=shapes, problems={**fitting.problems, model.ref: outcome})
