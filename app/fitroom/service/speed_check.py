"""Checks the expert cache by the speed of a model's first answers, which outranks the estimate."""

import logging
import statistics
import time
from dataclasses import dataclass, field

from fitroom.core import units
from fitroom.core.measurement import Timings
from fitroom.core.server import Activity, Launch, SpeedNotice
from fitroom.engines.llama_cpp.calibration import claim_duel_offer, refuse_cache
from fitroom.launch.resolve import plan_launch
from fitroom.measuring.duel_plans import duel_seconds, is_duel_worthwhile
from fitroom.measuring.timing import CACHE_WARMUP_TOKENS
from fitroom.planning.decode import DRAFT_CHANCE
from fitroom.storage.workspace import Workspace

_ANSWERS = 3
_LEAST_TOKENS = 64
_CLEARLY_SLOWER = {True: 0.93, False: 0.85}  # Than the safe plan, by whether that was measured.
IDLE_S = 15  # An agent's pauses between its requests are mostly shorter.


@dataclass
class _Watched:
    """One launch, through any restarts."""

    launch: Launch | None = None
    load_s: float = 0.0
    answers: dict[int, tuple[Timings, int]] = field(default_factory=dict)  # With each one's depth.
    is_judged: bool = False
    must_go_back: bool = False
    answered: int = 0
    busy_at: float = 0.0


class SpeedCheck:
    """It follows one model through its starts, on the thread of its engine."""

    def __init__(self, workspace: Workspace, idle_s: float = IDLE_S) -> None:
        self.notice: SpeedNotice | None = None
        self._workspace = workspace
        self._idle_s = idle_s
        self._watched = _Watched()

    def follow(self, launch: Launch, load_s: float) -> None:
        """Note that an engine has become ready, with an empty cache."""
        before = self._watched
        if launch is before.launch:
            before.answers = {}
            before.must_go_back = False  # Later plans leave the cache out in any case.
            return
        self._watched = _Watched(launch, load_s)
        self.notice = None
        if before.must_go_back and not launch.plan.options.moe_cache_mib:
            self._watched.is_judged = True
            text = (
                "The expert cache was slower on this computer, so this model now runs without it."
            )
            self.notice = SpeedNotice("cache_off", text, self._duel_offer(launch))

    def look(self, activity: Activity) -> None:
        watched = self._watched
        if activity.requests or activity.answered != watched.answered:
            watched.answered = activity.answered
            self.note_busy()
        if watched.is_judged or not (watched.launch and watched.launch.engine.traits.tunable):
            return
        self._note_answer(activity)
        if sum(number <= activity.answered for number in watched.answers) >= _ANSWERS:
            watched.is_judged = True
            try:
                self._judge(watched.launch)
            except Exception:  # The model goes on answering without the check.
                logging.getLogger(__name__).exception("The speed could not be checked")

    def note_busy(self) -> None:
        self._watched.busy_at = time.monotonic()

    def launch_to_replace(self) -> Launch | None:
        """Return the launch whose cache is slower, once the service has been idle for a while."""
        watched = self._watched
        is_idle = time.monotonic() - watched.busy_at >= self._idle_s
        return watched.launch if watched.must_go_back and is_idle else None

    def give_up(self) -> None:
        self._watched.must_go_back = False

    def _note_answer(self, activity: Activity) -> None:
        """An unfinished answer counts too, since the next may begin before the next look."""
        watched = self._watched
        latest = activity.latest
        is_busy = activity.requests > 0
        number = activity.answered + is_busy
        written_before = activity.tokens - (0 if is_busy else latest.tokens)
        if activity.shared:
            watched.answers.pop(number, None)
        elif latest.tokens >= _LEAST_TOKENS and written_before >= CACHE_WARMUP_TOKENS:
            watched.answers[number] = latest, (latest.prompt_tokens or 0) + latest.tokens // 2

    def _judge(self, launch: Launch) -> None:
        speeds = self._if_clearly_slower(launch) if launch.plan.rests_on_guess else None
        if speeds:
            refuse_cache(self._workspace, launch)
            self._watched.must_go_back = True
            text = (
                f"The expert cache is slower on this computer: {speeds}. Fitroom will load the "
                "model again without it, as soon as the server is idle."
            )
            self.notice = SpeedNotice("cache_slower", text)
            return
        duel_s = self._duel_offer(launch) if is_duel_worthwhile(launch) else None
        if duel_s:
            text = (
                "This model can run with or without an expert cache. Only a test can tell which "
                "is faster."
            )
            self.notice = SpeedNotice("duel_offered", text, duel_s)

    def _if_clearly_slower(self, launch: Launch) -> str | None:
        """Return the two speeds in words, if the cache is clearly the slower."""
        compared = []
        for answer, depth in self._watched.answers.values():
            safe = plan_launch(launch, context=launch.plan.context, moe_cache_mib=0, depth=depth)
            if answer.decode_tps and safe.plan.decode_tps and safe.plan.verdict.in_memory:
                expected = safe.plan.decode_tps * _drafting_luck(answer, safe.plan.mtp_draft)
                share = answer.decode_tps / expected / _CLEARLY_SLOWER[safe.plan.measured]
                compared.append((share, answer.decode_tps, expected))
        if not compared:
            return None
        share, seen, expected = statistics.median_high(compared)
        if share >= 1:
            return None
        return (
            f"answers came at {units.speed(seen)}, and about {units.speed(expected)} is expected "
            "without it"
        )

    def _duel_offer(self, launch: Launch) -> float | None:
        """Return the duel's length, but only the first time for a model."""
        is_first = claim_duel_offer(self._workspace, launch)
        return duel_seconds(launch, self._watched.load_s) if is_first else None


def _drafting_luck(answer: Timings, draft_tokens: int) -> float:
    """Return how much faster than planned MTP writes this text, whatever the placement."""
    if answer.acceptance is None:
        return 1.0
    planned = sum(DRAFT_CHANCE**position for position in range(draft_tokens + 1))
    return (1 + answer.acceptance * draft_tokens) / planned
