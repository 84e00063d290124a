"""Picks a repository's quant. The cards, the table and the commands all ask here, so they agree.

A download is kept for months, so the pick is made for the memory that is usually free. It is
remembered, and stays until another quant is clearly better.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.core.machine import Machine
from fitroom.core.model import Model, Repository
from fitroom.core.options import Aim, GivenOptions, LaunchOptions
from fitroom.core.server import Launch
from fitroom.core.shape import Shape
from fitroom.core.task import Task
from fitroom.core.units import MIB
from fitroom.engines.snapshot import Snapshot
from fitroom.fitting.last_picks import basis_of, keep_pick, last_pick
from fitroom.launch.profiles.profile import AUTOMATIC
from fitroom.launch.request import Request
from fitroom.launch.resolve import engine_for, plan_launch, resolve
from fitroom.launch.usual_memory import learnt_free_mib, usual_machine
from fitroom.models.find import list_quants
from fitroom.models.geometry import approximate_bits
from fitroom.models.shapes import known_shape
from fitroom.planning.identity import digest
from fitroom.planning.recommend import FLOOR_BITS, QuantPlan, choose_quant, is_sound

ShapeOf = Callable[[Model], Shape | None]

_OF_THE_QUESTION = ("engine", "rpc")  # With the aim, these options have a pick of their own.
_LIKELY_BITS = 0.9 * FLOOR_BITS  # An estimate from a file's size can be a little low.
_CLEARLY_SLOWER = 0.87
_KEPT_SPEED = 0.8  # Options that leave the pick this share of its speed do not reopen the choice.


@dataclass(frozen=True)
class QuantPick:
    launch: Launch  # as it is planned for the usual free memory
    reason: str
    change: str = ""  # why it has recently taken another's place

    @property
    def is_sound(self) -> bool:
        """Whether it usually fits in memory, and has enough bits to need no warning."""
        return is_sound(_quant_plan(self.launch))

    def notes(self, now: Launch | None) -> tuple[str, ...]:
        """Return what to say beside the pick. `now` is its launch for the memory that is free."""
        shortage = _shortage_words(now, self.launch.machine) if now else ""
        return tuple(filter(None, (self.change, shortage)))


def pick_quant(
    snapshot: Snapshot,
    repository: Repository,
    shape_of: ShapeOf,
    given: GivenOptions,
    task: Task,
    is_complete: bool = True,
) -> QuantPick | None:
    """Return the quant to recommend, or None if none can usually run.

    Unless `is_complete`, more shapes are still to come, and the pick is not remembered.
    """
    question = {key: given[key] for key in _OF_THE_QUESTION if given.get(key)}
    question["aim"] = Aim(given.get("aim") or Aim.CHAT)
    subject = digest(repository.ref.casefold(), sorted(question.items()))
    chooser = _Chooser(snapshot, repository.models, shape_of, question, task)
    key = ("pick", subject, chooser.files, chooser.downloads, is_complete)
    standing = snapshot.remember(key, lambda: chooser.standing_pick(subject, is_complete))
    if {**question, **given} == question:
        return standing
    # Other options, such as a long context, move the pick only if they do not suit it.
    if standing and standing.is_sound:
        before = standing.launch
        launch = usual_launch(snapshot, before.model, before.known_shape, given, task)
        keeps_speed = (launch.plan.decode_tps or 0) >= _KEPT_SPEED * (before.plan.decode_tps or 0)
        if keeps_speed and launch.plan.verdict.in_memory:
            return replace(standing, launch=launch)
    return chooser.choose(given, standing.launch.model.quant if standing else "")


def catalogue_pick(
    snapshot: Snapshot, source: str, given: GivenOptions, task: Task
) -> QuantPick | None:
    """Return a repository's pick without a network, from what is known of its files."""
    workspace = snapshot.workspace

    def shape_of(model: Model) -> Shape | None:
        with suppress(FitroomError):  # The table says what is wrong with a file.
            return snapshot.remember(("known", model), lambda: known_shape(workspace, model))
        return None

    repository = snapshot.remember(
        ("quants", source), lambda: list_quants(workspace, source, task, online=False)
    )
    return pick_quant(snapshot, repository, shape_of, given, task)


def usual_launch(
    snapshot: Snapshot, model: Model, shape: Shape, given: GivenOptions, task: Task
) -> Launch:
    """Plan a model for the usual free memory. No profile counts, so that quants compare fairly."""
    snapshot.add_shape(model, shape)
    context = resolve(snapshot, Request(model.ref, given, AUTOMATIC), task, model)
    return plan_launch(replace(context, machine=as_usual(snapshot, context.machine)))


def as_usual(snapshot: Snapshot, machine: Machine) -> Machine:
    """Return the machine with its usual free memory. One that is only described has no past."""

    def read() -> Machine:
        learnt_mib = {} if snapshot.described else learnt_free_mib(snapshot.workspace, machine)
        return usual_machine(machine, learnt_mib)

    return snapshot.remember(("usual", machine), read)


class _Chooser:
    """Plans as few of a repository's quants as the choice needs."""

    def __init__(
        self,
        snapshot: Snapshot,
        models: Sequence[Model],
        shape_of: ShapeOf,
        question: GivenOptions,
        task: Task,
    ) -> None:
        self._snapshot = snapshot
        self._shape_of = shape_of
        self._question = question
        self._task = task
        self._has_choice = len(models) > 1
        options = LaunchOptions(engine=question.get("engine"), rpc=question.get("rpc", ()))
        machine = snapshot.machine(engine_for(snapshot, options, task), task)
        memory_bytes = (machine.ram_mib + sum(gpu.vram_mib for gpu in machine.gpus)) * MIB
        # Where every file is too large, the smallest may still run from the disk.
        possible = [model for model in models if model.size_bytes < memory_bytes] or models[:1]
        coarse = {m.ref for m in possible if (approximate_bits(m) or FLOOR_BITS) < _LIKELY_BITS}
        self._coarse = [model for model in possible if model.ref in coarse]
        self._likely = self._with_shapes([model for model in possible if model.ref not in coarse])
        self.files = tuple((m.quant, m.size_bytes, shape.approximate) for m, shape in self._likely)
        self.downloads = frozenset(m.quant for m in models if m.path and not snapshot.described)

    def standing_pick(self, subject: str, is_complete: bool) -> QuantPick | None:
        """Return the pick for the automatic options, with the reason for a recent change."""
        if self._snapshot.described or not self._has_choice:
            return self.choose(self._question, "")
        workspace = self._snapshot.workspace
        last = last_pick(workspace, subject)
        pick = self.choose(self._question, last.name)
        if pick is None or not is_complete:
            return pick
        launch = pick.launch
        quant = launch.model.quant
        basis = basis_of(launch.machine, launch.engine, launch.calibration, self.files)
        is_new_download = quant in self.downloads and last.name not in self.downloads
        cause = "it is on this computer already" if is_new_download else ""
        kept = keep_pick(workspace, subject, last, quant, basis, cause)
        return replace(pick, change=kept.recent_change)

    def choose(self, given: GivenOptions, earlier: str) -> QuantPick | None:
        launches = self._planned(self._likely, given)
        if not any(is_sound(_quant_plan(launch)) for launch in launches):
            launches += self._planned(self._with_shapes(self._coarse), given)
        choice = choose_quant([_quant_plan(each) for each in launches], earlier, self.downloads)
        if choice is None:
            return None
        launch = next(each for each in launches if each.model.ref == choice.ref)
        return QuantPick(launch, choice.reason)

    def _with_shapes(self, models: Sequence[Model]) -> list[tuple[Model, Shape]]:
        pairs = ((model, self._shape_of(model)) for model in models)
        return [(model, shape) for model, shape in pairs if shape and shape.purpose == "chat"]

    def _planned(self, quants: Sequence[tuple[Model, Shape]], given: GivenOptions) -> list[Launch]:
        launches = []
        for model, shape in quants:
            self._task.cancel.check()
            launches.append(usual_launch(self._snapshot, model, shape, given, self._task))
        return launches


def _shortage_words(now: Launch, usual: Machine) -> str:
    """Say so if too little memory is free for this launch to be as good as it usually is."""
    if [gpu.id for gpu in usual.gpus] != [gpu.id for gpu in now.machine.gpus]:
        return ""  # Its profile names an engine that sees other cards.
    plan = plan_launch(replace(now, machine=usual)).plan
    if not plan.verdict.in_memory or not plan.decode_tps:
        return ""
    is_slower = (now.plan.decode_tps or 0) < _CLEARLY_SLOWER * plan.decode_tps
    if now.plan.verdict.in_memory and not is_slower:
        return ""
    speed = units.speed(plan.decode_tps)
    return f"Less memory than usual is free now. With the usual amount, expect about {speed}."


def _quant_plan(launch: Launch) -> QuantPlan:
    return launch.model, launch.known_shape, launch.plan
