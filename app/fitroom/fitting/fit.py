"""Plans every quant of a repository on one machine, for the Models page and `fitroom fit`.

`open_fitting` reads the headers once and the snapshot caches the other inputs, so the table is fast
enough to follow a slider.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.machine import Machine
from fitroom.core.model import Model, Repository
from fitroom.core.options import GivenOptions, LaunchOptions
from fitroom.core.plan import EMBEDDING_MODEL, Plan
from fitroom.core.server import Launch
from fitroom.core.shape import Shape
from fitroom.core.task import Progress, Task
from fitroom.engines.registry import backend_for
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.pick import catalogue_pick, pick_quant
from fitroom.launch.profiles.profile import AUTOMATIC
from fitroom.launch.request import Request
from fitroom.launch.resolve import engine_for, plan_launch, resolve
from fitroom.measuring.hollow_folder import sweep
from fitroom.models.catalogue import catalogue_models
from fitroom.models.find import list_quants
from fitroom.models.shapes import UNREACHABLE, can_be_read, exact_shape, known_shape
from fitroom.planning.recommend import Choice, Picks, Quality, quality, recommend
from fitroom.storage.workspace import Workspace

_READERS = 4
_UNREAD = "Its header has not been read yet."


@dataclass(frozen=True)
class FitInputs:
    repository: Repository
    snapshot: Snapshot
    machine: Machine  # as the usual engine sees it
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # by model ref, where one is known
    problems: Mapping[str, FitroomError] = field(default_factory=dict)  # by model ref

    @property
    def notes(self) -> tuple[str, ...]:
        """The repository's notes, and the reason why some rows stay approximate."""
        causes = [error.message for ref, error in self.problems.items() if ref in self.shapes]
        why = [f"{cause} Rows whose header was not read are approximate." for cause in causes[:1]]
        return (*self.repository.notes, *why)

    @property
    def is_complete(self) -> bool:
        """Whether every quant has a shape, or a fault of its own that rules it out."""
        faulty = {ref for ref, error in self.problems.items() if error.code not in UNREACHABLE}
        return all(m.ref in self.shapes or m.ref in faulty for m in self.repository.models)

    def require_a_plan(self) -> None:
        """Raise the first quant's problem if no quant could be read."""
        if self.problems and not self.shapes:
            raise next(iter(self.problems.values()))


@dataclass(frozen=True)
class FitRow:
    model: Model
    launch: Launch | None = None  # what Run would start
    quality: Quality | None = None
    problem: str = ""  # why there is no plan

    @property
    def plan(self) -> Plan | None:
        return self.launch.plan if self.launch else None

    @property
    def tps(self) -> float:
        return (self.plan and self.plan.decode_tps) or 0

    @property
    def shape(self) -> Shape | None:
        return self.launch.shape if self.launch else None


@dataclass(frozen=True)
class Smaller:
    repository: Repository
    row: FitRow


@dataclass(frozen=True)
class FitTable:
    rows: tuple[FitRow, ...]
    picks: Picks
    smaller: Smaller | None = None  # another model that fits, when nothing here does


def open_fitting(
    snapshot: Snapshot,
    source: str,
    given: GivenOptions,
    task: Task,
    online: bool = True,
    on_update: Callable[[FitInputs], None] | None = None,
) -> FitInputs:
    """List a repository's quants and read their headers.

    `on_update` gets what is known at once, and is called again as each header arrives.
    """
    workspace = snapshot.workspace
    sweep(workspace)
    repository = list_quants(workspace, source, task, online=online)
    options = LaunchOptions(engine=given.get("engine"), rpc=given.get("rpc", ()))
    machine = snapshot.machine(engine_for(snapshot, options, task), task)
    fitting = FitInputs(repository, snapshot, machine)
    for model in repository.models:
        task.cancel.check()
        fitting = _with_outcome(fitting, model, _attempt(known_shape, workspace, model))
    publish = on_update or (lambda _: None)
    publish(fitting)
    # A hub that could not list the files will not serve them either.
    unread = _unread(fitting) if online and repository.live else []
    for model, outcome in _read_headers(workspace, unread, task):
        fitting = _with_outcome(fitting, model, outcome)
        publish(fitting)
    return fitting


def for_the_table(snapshot: Snapshot, given: GivenOptions, task: Task) -> GivenOptions:
    """Drop an engine whose settings we do not plan from `given`: the rows are GGUF files."""
    if backend_for(snapshot.workspace, given.get("engine")).traits.tunable:
        return given
    task.tell("This table is for llama.cpp. `fitroom plan` can plan for other engines.")
    return {key: value for key, value in given.items() if key != "engine"}


def fit_table(fitting: FitInputs, given: GivenOptions, task: Task) -> FitTable:
    """Plan every quant, and pick the recommended, the fastest and the finest."""
    quiet = Task(task.cancel)  # a profile's notices are for its launch
    rows = tuple(
        _row(fitting, model, fitting.shapes.get(model.ref), given, quiet)
        for model in fitting.repository.models
    )
    planned = [(row.model, row.shape, row.plan) for row in rows if row.shape and row.plan]
    if planned and all(shape.purpose == "embedding" for _, shape, _ in planned):
        return FitTable(rows, Picks(reason=EMBEDDING_MODEL))
    shapes = {model.ref: shape for model, shape, _ in planned}
    pick = pick_quant(
        fitting.snapshot,
        fitting.repository,
        lambda model: shapes.get(model.ref),
        given,
        quiet,
        fitting.is_complete,
    )
    choice = None
    plans = [plan for _, _, plan in planned]
    if pick:
        ref = pick.launch.model.ref
        now = next(row.launch for row in rows if row.model.ref == ref)
        choice = Choice(ref, pick.reason, pick.notes(now))
        plans.append(pick.launch.plan)
    nothing_fits = plans and not any(plan.verdict.in_memory for plan in plans)
    smaller = _smaller(fitting, given, quiet) if nothing_fits else None
    return FitTable(rows, recommend(planned, choice), smaller)


def _row(
    fitting: FitInputs, model: Model, shape: Shape | None, given: GivenOptions, task: Task
) -> FitRow:
    if shape is None:
        problem = fitting.problems.get(model.ref)
        return FitRow(model, problem=problem.message if problem else _UNREAD)
    if shape.purpose == "drafting":
        return FitRow(model, problem="This is a draft model, which runs only beside another.")
    return plan_row(fitting.snapshot, model, shape, given, task)


def plan_row(
    snapshot: Snapshot, model: Model, shape: Shape, given: GivenOptions, task: Task
) -> FitRow:
    """Plan one quant. If its default profile cannot be used, the row has a problem instead."""
    snapshot.add_shape(model, shape)
    request = Request(model.ref, given)
    try:
        launch = plan_launch(resolve(snapshot, request, task, model))
    except FitroomError as error:
        # If the profile is not the cause, this raises again, since every row would fail alike.
        resolve(snapshot, replace(request, profile=AUTOMATIC), task, model)
        task.cancel.check()
        return FitRow(model, problem=f"Its default profile cannot be used. {error.message}")
    if launch.plan.decode_tps is None and not (launch.engine.traits.tunable or request.engine):
        launch = _on_llama_cpp(snapshot, request, launch, task)
    return FitRow(model, launch, quality(model, shape))


def _on_llama_cpp(snapshot: Snapshot, request: Request, default: Launch, task: Task) -> Launch:
    """Plan a quant whose default engine has no speed by which to compare it with the others."""
    automatic = replace(request, profile=AUTOMATIC)
    launch = plan_launch(resolve(snapshot, automatic, task, default.model))
    warning = f"This quant runs on {default.engine.name}. The figures here are llama.cpp's."
    return replace(launch, plan=replace(launch.plan, warnings=(warning, *launch.plan.warnings)))


def _smaller(fitting: FitInputs, given: GivenOptions, task: Task) -> Smaller | None:
    """Find the highest-scored model whose pick fits, and needs no warning."""
    snapshot = fitting.snapshot
    suggested = [pair for pair in catalogue_models() if pair[0].good_at]
    for _, (source, *_) in sorted(suggested, key=lambda pair: -sum(pair[0].scores.values())):
        pick = catalogue_pick(snapshot, source.ref, given, task)
        if pick and pick.is_sound:
            row = plan_row(snapshot, pick.launch.model, pick.launch.known_shape, given, task)
            if row.plan and row.plan.verdict.in_memory:
                return Smaller(source, row)
    return None


def _unread(fitting: FitInputs) -> list[Model]:
    return [
        model
        for model in fitting.repository.models
        if can_be_read(model)
        and model.ref not in fitting.problems
        and (model.ref not in fitting.shapes or fitting.shapes[model.ref].approximate)
    ]


def _attempt(read: Callable[..., Shape | None], *arguments: object) -> Shape | FitroomError | None:
    """Return the shape, or the error, so that a bad file spoils only its own row."""
    try:
        return read(*arguments)
    except Cancelled:
        raise
    except FitroomError as error:
        return error


def _read_headers(
    workspace: Workspace, models: Sequence[Model], task: Task
) -> Iterator[tuple[Model, Shape | FitroomError | None]]:
    stopped: list[FitroomError] = []  # an error that every further request would get too

    def read(model: Model) -> tuple[Model, Shape | FitroomError | None]:
        task.cancel.check()
        outcome = stopped[0] if stopped else _attempt(exact_shape, workspace, model, task)
        if isinstance(outcome, FitroomError) and outcome.code in UNREACHABLE:
            stopped.append(outcome)
        return model, outcome

    if not models:
        return
    task.report(Progress("Reading the quants' headers", 0, len(models)))
    yield read(models[0])  # alone and first, so that the others can skip the same vocabulary
    with ThreadPoolExecutor(_READERS, "fitroom-headers") as readers:
        reading = [readers.submit(read, model) for model in models[1:]]
        for count, done in enumerate(as_completed(reading), 2):
            task.report(Progress("Reading the quants' headers", count, len(models)))
            yield done.result()


def _with_outcome(
    fitting: FitInputs, model: Model, outcome: Shape | FitroomError | None
) -> FitInputs:
    if outcome is None:
        return fitting
    if isinstance(outcome, Shape):
        return replace(fitting, shapes={**fitting.shapes, model.ref: outcome})
    shapes = dict(fitting.shapes)
    if outcome.code not in UNREACHABLE:
        shapes.pop(model.ref, None)  # the catalogue's estimate would hide a real fault
    return replace(fitting, shapes=shapes, problems={**fitting.problems, model.ref: outcome})
