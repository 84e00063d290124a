"""Describes the result of a tuning run: what changed, what it gained, and how sure that is."""

import math

from fitroom.core import units
from fitroom.core.measurement import Measurement
from fitroom.core.options import OPTIONS, Aim, value_words
from fitroom.tuning.tune_space import Candidates, launch_values
from fitroom.tuning.tune_trials import Trials
from fitroom.tuning.tuner.search import Finding, Searching, SearchOutcome

_ENOUGH_LOADS = 12
_SPARE_TIME = 1.3  # a factor on the loads' time, for the long prompt and for slow candidates
_CLOSE_ENOUGH = 0.05  # an unproven gain above this means that the search is not conclusive


def gain_words(
    candidates: Candidates,
    finding: Finding,
    trials: Trials,
    before: Measurement | None,
    after: Measurement,
) -> list[str]:
    """Return a headline with the gain, and a line that lists the changed settings."""
    old = trials.latest(candidates.space.start).launch
    new = trials.latest(finding.point).launch
    is_agent = old.options.aim is Aim.AGENT
    speed = units.speed(after.decode_tps)
    was = launch_values(old)
    now = launch_values(new)
    changes = "; ".join(
        f"{setting.title} from {value_words(key, was[key])} to {value_words(key, now[key])}"
        for key, setting in OPTIONS.items()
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


def no_gain_words(search: Searching, trials: Trials, kept: Measurement) -> str:
    """Return the headline for a run that found nothing clearly faster."""
    speed = units.speed(kept.decode_tps)
    if _is_thorough(search, trials) and search.finding().gain < _CLOSE_ENOUGH:
        return f"Already the best: nothing was clearly faster than {speed}."
    return f"Nothing has been clearly faster than {speed} so far."


def remarks(search: Searching, trials: Trials, cancelled: bool) -> list[str]:
    """Return notes on how sure the result is, on failed trials and on the time needed."""
    said = _leader_remarks(search.finding(), trials, cancelled)
    wrong = [trial for trial in trials.done if trial.is_wrong]
    if wrong:
        # The trial with the fewest changes comes nearest to naming the cause.
        plainest = min(wrong, key=lambda trial: len(trial.label))
        said.append(f"“{plainest.label}” was ruled out. {plainest.failure}")
    if len(wrong) > 1:
        said.append(f"In all, {len(wrong)} trials were ruled out for their answers.")
    failed = sum(1 for trial in trials.done if trial.failure and not trial.is_wrong)
    if failed:
        said.append(f"{failed} of {len(trials.done)} trials failed, or were too slow to finish.")
    if not (_is_thorough(search, trials) or cancelled):
        seconds = trials.seconds_per_load()
        minutes = math.ceil(seconds * _ENOUGH_LOADS * _SPARE_TIME / 60)
        said.append(
            f"Each trial took {units.duration(seconds)}; a fuller search needs about {minutes} min."
        )
    return said


def _leader_remarks(finding: Finding, trials: Trials, cancelled: bool) -> list[str]:
    label = trials.latest(finding.point).label
    if finding.ending is SearchOutcome.WON:
        duel = "It won in alternating runs, and" if finding.noise else "It"
        return [f"{duel} survived a prompt of {trials.longest_prompt(finding.point):,} tokens."]
    if finding.ending is SearchOutcome.UNCONFIRMED and cancelled:
        return ["Tuning was cancelled, so this is the best so far and was not checked again."]
    if finding.gain <= 0:
        return []
    if finding.ending is SearchOutcome.UNCONFIRMED:
        lead = f"“{label}” looked {finding.gain:.0%} faster, but there was no time to check it."
        return [lead, "Tune again with more minutes."]
    close = f"{finding.gain:.1%} faster, where two runs can differ by {finding.noise:.1%}"
    said = [f"The closest was “{label}”: {close}."]
    if finding.gain >= _CLOSE_ENOUGH:
        said.append("The runs varied a lot. Close other programs, and tune again.")
    return said


def _is_thorough(search: Searching, trials: Trials) -> bool:
    return search.exhausted or len(trials.done) >= _ENOUGH_LOADS
