"""Finds a model's fastest settings by measuring, and makes them its default on this machine."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from fitroom.domain import units
from fitroom.domain.engine import Kind
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.measurement import Measurement
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.domain.wish_table import SETTINGS, describe
from fitroom.domain.wishes import Aim, Wishes
from fitroom.engines.llama_cpp.raw_flags import absorb_flags
from fitroom.engines.names import engine_kind
from fitroom.measuring.belief import Point
from fitroom.measuring.results import Study, save_result
from fitroom.measuring.search import Ending, Finding, Search
from fitroom.measuring.timing import Method, summarise
from fitroom.measuring.trial import trial_method
from fitroom.profiles.profile import Profile
from fitroom.storage.workspace import Workspace
from fitroom.workflows.runtime import Runtime
from fitroom.workflows.serving.launch import prepare_launch
from fitroom.workflows.tuning.bench import result_of, teach_planner
from fitroom.workflows.tuning.profile_book import create, free_name, offers, open_subject
from fitroom.workflows.tuning.tune_space import Candidates, launch_values
from fitroom.workflows.tuning.tune_trials import OutOfTime, Trial, Trials

DEFAULT_MINUTES = 5.0
MAX_MINUTES = 1440
_ENOUGH_LOADS = 12
_CLOSE_ENOUGH = 0.05  # an unproven gain above this leaves the question open
_NAMES = {Aim.CHAT: "Tuned for chat", Aim.AGENT: "Tuned for agents"}


@dataclass(frozen=True)
class Tuned:
    before: Measurement | None  # None where the starting settings could not run
    after: Measurement
    launch: Launch
    profile: Profile | None  # None where it was cancelled with nothing to keep
    words: tuple[str, ...]  # the first is the headline
    trials: tuple[Trial, ...]
    is_changed: bool
    is_confirmed: bool
    was_cancelled: bool
    seconds: float


def tune(
    runtime: Runtime,
    ref: str,
    wishes: Wishes,
    task: Task,
    minutes: float = DEFAULT_MINUTES,
    profile: str | None = None,
    on_trial: Callable[[Trial], object] = lambda trial: None,
) -> Tuned:
    """The budget starts once engine and model are here. Cancelling keeps the best so far."""
    workspace = runtime.workspace
    if not 0 < minutes <= MAX_MINUTES:
        message = f"Tuning takes more than 0 and at most {MAX_MINUTES} minutes, not {minutes:g}."
        raise FitroomError("usage", message)
    _require_llama_cpp(engine_kind(workspace, wishes.engine))
    launch = prepare_launch(workspace, ref, wishes, task, profile, discount=runtime.server.discount)
    _require_llama_cpp(launch.engine.kind)
    with runtime.server.lent(task):
        began, budget_s = time.monotonic(), minutes * 60
        method = trial_method(launch.wishes.aim, launch.plan, budget_s)
        candidates = Candidates(workspace, launch, absorb_flags(wishes), method, task)
        search = Search(candidates.space)
        trials = Trials(workspace, candidates, method, began, budget_s, task)
        with suppress(Cancelled, OutOfTime):
            while load := search.next_load(trials.loads_left(), trials.start_cost()):
                trial = trials.run(load)
                search.record(load, trial.timed.score if trial.timed else None)
                on_trial(trial)
        tuned = _conclude(runtime, candidates, search, trials, method, task)
        return replace(tuned, seconds=time.monotonic() - began)


def _require_llama_cpp(kind: Kind) -> None:
    if kind is not Kind.LLAMA_CPP:
        message = "The tuner searches llama.cpp's settings. Other engines can be benchmarked."
        raise FitroomError("unsupported_engine", message)


def _conclude(
    runtime: Runtime,
    candidates: Candidates,
    search: Search,
    trials: Trials,
    method: Method,
    task: Task,
) -> Tuned:
    start, finding, cancelled = candidates.space.start, search.finding(), task.cancel.requested
    before = _pooled(trials.done, start)
    accepted = finding.ending is Ending.WON or (
        finding.ending is Ending.UNCONFIRMED and (cancelled or before is None)
    )
    point = finding.point if accepted else start
    if (after := _pooled(trials.done, point)) is None:
        task.cancel.check()
        raise next(trial.failure for trial in trials.done if trial.failure)
    launches = {trial.load.point: trial.launch for trial in trials.done}
    is_thorough = search.exhausted or len(trials.done) >= _ENOUGH_LOADS
    if accepted:
        words = _gain_words(candidates, finding, launches, before, after)
    elif is_thorough and finding.gain < _CLOSE_ENOUGH:
        words = [f"Already the best: nothing clearly beat {units.speed(after.decode_tps)}."]
    else:
        words = [f"Nothing has clearly beaten {units.speed(after.decode_tps)} so far."]
    words += _remarks(finding, trials, cancelled, is_thorough)
    finishing = replace(task, cancel=Task().cancel)  # the result is kept even after Cancel
    _keep_results(runtime.workspace, trials.done, start, point, method, finishing)
    saved = None
    if accepted or not cancelled:
        wishes = candidates.to_keep(point, launches[point])
        saved = _save(runtime, launches[point], wishes, " ".join(words[: 1 + accepted]), finishing)
        kept = describe(saved.wishes)
        words.append(f"Saved as “{saved.name}”, this model's default on this computer: {kept}.")
    is_confirmed = finding.ending is Ending.WON
    done = tuple(trials.done)
    return Tuned(
        before,
        after,
        launches[point],
        saved,
        tuple(words),
        done,
        accepted,
        is_confirmed,
        cancelled,
        0,
    )


def _pooled(trials: Sequence[Trial], point: Point) -> Measurement | None:
    """The runs of a point's loads together: those of the alternation, where there was one."""
    loads = [trial for trial in trials if trial.load.point == point]
    timed = [trial.timed for trial in loads[1:] or loads if trial.timed]
    if not timed or any(trial.failure for trial in loads):
        return None
    last = timed[-1].measurement
    pooled = summarise([run for each in timed for run in each.runs])
    return replace(pooled, devices=last.devices, ram_used_mib=last.ram_used_mib)


def _gain_words(
    candidates: Candidates,
    finding: Finding,
    launches: dict[Point, Launch],
    before: Measurement | None,
    after: Measurement,
) -> list[str]:
    old, new = launches[candidates.space.start], launches[finding.point]
    is_agent, speed = old.wishes.aim is Aim.AGENT, units.speed(after.decode_tps)
    was, now = launch_values(old), launch_values(new)
    changes = "; ".join(
        f"{setting.title} from {setting.show(was[key])} to {setting.show(now[key])}"
        for key, setting in SETTINGS.items()
        if key in candidates.changed(finding.point) or (key == "n_cpu_moe" and was[key] != now[key])
    )
    if before is None:
        return [f"The starting settings did not run. These do, at {speed}.", f"Changed: {changes}."]
    gained = f"answers went from {before.decode_tps:.1f} to {after.decode_tps:.1f} tok/s"
    if is_agent and before.prefill_tps and after.prefill_tps:
        reading = f"from {before.prefill_tps:.0f} to {after.prefill_tps:.0f} tok/s"
        gained = f"prompts went {reading}, and {gained}"
    what = "faster for an agent's turn" if is_agent else "faster"
    return [f"{finding.gain:.0%} {what}: {gained}.", f"Changed: {changes}."]


def _remarks(finding: Finding, trials: Trials, cancelled: bool, is_thorough: bool) -> list[str]:
    label = next(trial.label for trial in trials.done if trial.load.point == finding.point)
    longest = max((t.timed.long_prompt_tokens for t in trials.done if t.timed), default=0)
    failed = sum(1 for trial in trials.done if trial.failure)
    remarks = []
    if finding.ending is Ending.WON:
        duel = "It won in alternating runs, and" if finding.noise else "It ran well again, and"
        remarks.append(f"{duel} survived a prompt of {longest:,} tokens.")
    elif finding.ending is Ending.UNCONFIRMED and cancelled:
        remarks.append(
            "Tuning was cancelled, so this is the best so far and was not checked again."
        )
    elif finding.ending is Ending.UNCONFIRMED and finding.gain:
        remarks.append(
            f"“{label}” looked {finding.gain:.0%} faster, but could not be checked again."
        )
    elif finding.ending is Ending.TOO_CLOSE and finding.gain > 0:
        remarks.append(
            f"The closest was “{label}”: {finding.gain:.1%} faster, within the noise of "
            f"{finding.noise:.1%}."
        )
    if finding.ending is Ending.TOO_CLOSE and finding.gain >= _CLOSE_ENOUGH:
        remarks.append("The runs varied a lot. Close other programs, and tune again.")
    if failed:
        remarks.append(f"{failed} of the {len(trials.done)} trials crashed or crawled.")
    if not (is_thorough or cancelled):
        minutes = math.ceil(trials.seconds_per_load() * _ENOUGH_LOADS * 1.3 / 60)
        remarks.append(
            f"Each trial took {units.duration(trials.seconds_per_load())}; "
            f"a fuller search needs about {minutes} min."
        )
    return remarks


def _keep_results(
    workspace: Workspace,
    trials: Sequence[Trial],
    start: Point,
    kept: Point,
    method: Method,
    task: Task,
) -> None:
    run = uuid.uuid4().hex
    for point, trial in {trial.load.point: trial for trial in trials}.items():
        if measurement := _pooled(trials, point):
            label = "Before tuning" if point == start and kept != start else trial.label
            label += " (kept)" * (point == kept)
            result = result_of(trial.launch, run, Study.TUNE, label, method, measurement)
            save_result(workspace.database, result)
            if point in (start, kept):  # one short load of a loser is too little to plan by
                teach_planner(workspace, trial.launch, method, measurement, task)


def _save(runtime: Runtime, launch: Launch, wishes: Wishes, note: str, task: Task) -> Profile:
    """Replace an earlier tuning for this aim, but never a profile that the user has edited."""
    workspace, subject = runtime.workspace, open_subject(runtime, launch.model.ref, Task())
    earlier = [
        offer.profile
        for offer in offers(workspace, subject, task)
        if offer.profile.tuned and not offer.is_borrowed and offer.wishes.aim == wishes.aim
    ]
    name = earlier[0].name if earlier else free_name(workspace, subject, _NAMES[wishes.aim])
    profile = Profile(name, wishes, subject.origin, is_default=True, tuned=True, note=note)
    return create(workspace, subject, profile, task, overwrite=True)
