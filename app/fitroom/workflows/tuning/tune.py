"""Finds a model's fastest settings by measuring, and makes them its default on this machine."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from fitroom.backends.llama_cpp.raw_flags import absorb_flags
from fitroom.backends.names import engine_kind
from fitroom.domain.cancel import Cancel
from fitroom.domain.engine import Kind
from fitroom.domain.errors import Cancelled, FitroomError
from fitroom.domain.measurement import Measurement
from fitroom.domain.option_table import describe
from fitroom.domain.options import Aim, LaunchOptions
from fitroom.domain.server import Launch
from fitroom.domain.task import Task
from fitroom.launch.prepare import prepare_launch
from fitroom.measuring.results import Study, save_result
from fitroom.measuring.trial import trial_method
from fitroom.measuring.tuner.belief import Point
from fitroom.measuring.tuner.search import SearchOutcome, TunerSearch
from fitroom.profiles.profile import Profile
from fitroom.storage.workspace import Workspace
from fitroom.workflows.runtime import Runtime
from fitroom.workflows.tuning.bench import result_of, teach_planner
from fitroom.workflows.tuning.profile_book import create, free_name, offers, open_target
from fitroom.workflows.tuning.tune_space import Candidates
from fitroom.workflows.tuning.tune_trials import OutOfTime, Trial, Trials
from fitroom.workflows.tuning.tune_words import gain_words, no_gain_words, remarks

DEFAULT_MINUTES = 5.0
MAX_MINUTES = 1440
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
    options: LaunchOptions,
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
    _require_llama_cpp(engine_kind(workspace, options.engine))
    launch = prepare_launch(
        workspace, ref, options, task, profile, discount=runtime.server.discount
    )
    _require_llama_cpp(launch.engine.kind)
    with runtime.server.lent(task):
        began, budget_s = time.monotonic(), minutes * 60
        method = trial_method(launch.options.aim, launch.plan, budget_s)
        candidates = Candidates(workspace, launch, absorb_flags(options), method, task)
        search = TunerSearch(candidates.space)
        trials = Trials(workspace, candidates, method, began, budget_s, task)
        with suppress(Cancelled, OutOfTime):
            while load := search.next_load(trials.loads_left(), trials.start_cost()):
                trial = trials.run(load)
                if trial.timed:
                    search.record(load, trial.timed.score, trial.timed.scatter)
                else:
                    search.record(load, None)
                on_trial(trial)
        return _conclude(runtime, candidates, search, trials, task)


def _require_llama_cpp(kind: Kind) -> None:
    if kind is not Kind.LLAMA_CPP:
        message = "The tuner searches llama.cpp's settings. Other engines can be benchmarked."
        raise FitroomError("unsupported_engine", message)


def _conclude(
    runtime: Runtime, candidates: Candidates, search: TunerSearch, trials: Trials, task: Task
) -> Tuned:
    start, finding, cancelled = candidates.space.start, search.finding(), task.cancel.requested
    before = trials.pooled(start)
    accepted = finding.ending is SearchOutcome.WON or (
        finding.ending is SearchOutcome.UNCONFIRMED and (cancelled or before is None)
    )
    point = finding.point if accepted else start
    if (after := trials.pooled(point)) is None:
        task.cancel.check()
        raise next(trial.failure for trial in trials.done if trial.failure)
    launch = trials.latest(point).launch
    if accepted:
        outcome = gain_words(candidates, finding, trials, before, after)
    else:
        outcome = [no_gain_words(search, trials, after)]
    words = outcome + remarks(search, trials, cancelled)
    finishing = replace(task, cancel=Cancel())  # the result is kept even after Cancel
    _keep_results(runtime.workspace, trials, start, point, finishing)
    saved = None
    if accepted or not cancelled:
        options = candidates.to_keep(point, launch)
        saved = _save(runtime, launch, options, " ".join(outcome), finishing)
        kept = describe(saved.options)
        words.append(f"Saved as “{saved.name}”, this model's default on this computer: {kept}.")
    return Tuned(
        before=before,
        after=after,
        launch=launch,
        profile=saved,
        words=tuple(words),
        trials=tuple(trials.done),
        is_changed=accepted,
        is_confirmed=finding.ending is SearchOutcome.WON,
        was_cancelled=cancelled,
        seconds=trials.elapsed_s,
    )


def _keep_results(
    workspace: Workspace, trials: Trials, start: Point, kept: Point, task: Task
) -> None:
    run, method = uuid.uuid4().hex, trials.method
    for point, trial in {trial.load.point: trial for trial in trials.done}.items():
        if measurement := trials.pooled(point):
            label = "Before tuning" if point == start and kept != start else trial.label
            label += " (kept)" * (point == kept)
            result = result_of(trial.launch, run, Study.TUNE, label, method, measurement)
            save_result(workspace.database, result)
            if point in (start, kept):  # one short load of a loser is too little to plan by
                teach_planner(workspace, trial.launch, method, measurement, task)


def _save(
    runtime: Runtime, launch: Launch, options: LaunchOptions, note: str, task: Task
) -> Profile:
    """Replace an earlier tuning for this aim, but never a profile that the user has edited."""
    workspace, target = runtime.workspace, open_target(runtime, launch.model.ref, Task())
    earlier = [
        offer.profile
        for offer in offers(workspace, target, task)
        if offer.profile.tuned and not offer.is_borrowed and offer.options.aim == options.aim
    ]
    name = earlier[0].name if earlier else free_name(workspace, target, _NAMES[options.aim])
    profile = Profile(name, options, target.origin, is_default=True, tuned=True, note=note)
    return create(workspace, target, profile, task, overwrite=True)
