"""Gives the machine the last word on the expert cache, by the speed of a server's first answers."""

import logging
import statistics
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from fitroom.core import units
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.feed import Feed
from fitroom.core.measurement import Timings
from fitroom.core.server import Activity, Launch, Phase
from fitroom.core.task import Task
from fitroom.engines.llama_cpp.calibration import claim_duel_offer, refuse_cache
from fitroom.launch.pool import Pool
from fitroom.launch.recovery import without_cache
from fitroom.launch.resolve import plan_launch
from fitroom.measuring.duel_plans import duel_seconds, is_duel_worthwhile
from fitroom.measuring.timing import CACHE_WARMUP_TOKENS
from fitroom.planning.decode import DRAFT_CHANCE

_LOOK_S = 0.5
_ANSWERS = 3
_LEAST_TOKENS = 64
_CLEARLY_SLOWER = {True: 0.93, False: 0.85}  # than the safe plan, by whether that was measured
IDLE_S = 15  # an agent's pauses between its requests are mostly shorter


@dataclass(frozen=True)
class SpeedNotice:
    code: str  # cache_slower, cache_off or duel_offered
    text: str
    launch: Launch  # that it is about
    duel_s: float | None = None  # where it offers one


@dataclass
class _Watched:
    """One launch, through any restarts."""

    launch: Launch | None = None
    load_s: float = 0.0
    pid: int | None = None
    cold_at_tokens: int = 0  # the engine's count when its cache was last empty
    answers: dict[int, tuple[Timings, int]] = field(default_factory=dict)  # and each one's depth
    is_judged: bool = False
    must_go_back: bool = False
    last_work: tuple[int, float] = (0, 0.0)  # the count of answers, and when it was last busy


class SpeedCheck:
    def __init__(self, pool: Pool, idle_s: float = IDLE_S) -> None:
        self.notice: Feed[SpeedNotice | None] = Feed(None)
        self._pool = pool
        self._idle_s = idle_s
        self._watched = _Watched()
        self._loading_s = 0.0
        self._task = Task()
        self._thread = threading.Thread(target=self._loop, name="fitroom-speed", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._task.cancel.request()
        if self._thread.is_alive():
            self._thread.join()

    def _loop(self) -> None:
        with suppress(Cancelled):
            while True:
                self._task.cancel.sleep(_LOOK_S)
                try:
                    self.look()
                except Exception as error:
                    self._watched.is_judged = True
                    self._watched.must_go_back = False
                    if not isinstance(error, Cancelled):
                        logging.getLogger(__name__).exception("The speed could not be checked")

    def look(self) -> None:
        state = self._pool.server.state.value
        activity = self._pool.server.activity()
        if state.phase is Phase.STARTING:
            self._loading_s += _LOOK_S
            return
        load_s = self._loading_s
        self._loading_s = 0.0
        if state.launch is not self._watched.launch:
            self._watched = _Watched(state.launch, load_s)
            notice = self.notice.value
            if notice and notice.launch is not state.launch:
                self.notice.publish(None)
        watched = self._watched
        launch = state.launch
        is_ours = not self._pool.server.is_mirror  # another Fitroom checks its own
        if not (launch and activity and launch.engine.traits.tunable and is_ours):
            return
        if state.pid != watched.pid or activity.sleeping:
            watched.pid = state.pid
            watched.answers = {}
            watched.cold_at_tokens = activity.tokens if activity.sleeping else 0
        if activity.requests or activity.answered != watched.last_work[0]:
            watched.last_work = activity.answered, time.monotonic()
        if not watched.is_judged:
            self._note_answer(activity)
            if sum(number <= activity.answered for number in watched.answers) >= _ANSWERS:
                watched.is_judged = True
                self._judge(launch)
        elif watched.must_go_back and time.monotonic() - watched.last_work[1] >= self._idle_s:
            self._go_back(launch)

    def _note_answer(self, activity: Activity) -> None:
        """One that is still going on counts too, since the next may begin before we look again."""
        watched = self._watched
        latest = activity.latest
        is_busy = activity.requests > 0
        number = activity.answered + is_busy
        written_before = (
            activity.tokens - watched.cold_at_tokens - (0 if is_busy else latest.tokens)
        )
        if activity.shared:
            watched.answers.pop(number, None)
        elif latest.tokens >= _LEAST_TOKENS and written_before >= CACHE_WARMUP_TOKENS:
            watched.answers[number] = latest, (latest.prompt_tokens or 0) + latest.tokens // 2

    def _judge(self, launch: Launch) -> None:
        if launch.plan.rests_on_guess and (speeds := self._if_clearly_slower(launch)):
            refuse_cache(self._pool.workspace, launch)
            self._watched.must_go_back = True
            text = (
                f"The expert cache is slower on this computer: {speeds}. Fitroom will load the "
                "model again without it, as soon as the server is idle."
            )
            self.notice.publish(SpeedNotice("cache_slower", text, launch))
        elif is_duel_worthwhile(launch) and (duel_s := self._duel_offer(launch)):
            text = "This model can run with or without an expert cache. Only a test can tell which "
            self.notice.publish(SpeedNotice("duel_offered", f"{text}is faster.", launch, duel_s))

    def _if_clearly_slower(self, launch: Launch) -> str | None:
        """The two speeds, in words."""
        compared = []
        for answer, depth in self._watched.answers.values():
            safe = plan_launch(launch, context=launch.plan.context, moe_cache_mib=0, depth=depth)
            if answer.decode_tps and safe.plan.decode_tps and safe.plan.verdict.in_memory:
                expected = safe.plan.decode_tps * _drafting_luck(answer, safe.plan.mtp_draft)
                share = answer.decode_tps / expected / _CLEARLY_SLOWER[safe.plan.measured]
                compared.append((share, answer.decode_tps, expected))
        if not compared or (typical := statistics.median_high(compared))[0] >= 1:
            return None
        seen, expected_words = map(units.speed, typical[1:])
        return f"answers came at {seen}, and about {expected_words} is expected without it"

    def _go_back(self, launch: Launch) -> None:
        pool = self._pool
        watched = self._watched
        if not self._is_still_idle(launch):
            return
        safe = without_cache(pool.workspace, launch, self._task, pool.with_server_memory_freed)
        if not self._is_still_idle(launch):  # planning takes a second or two
            return
        watched.must_go_back = False
        task = Task()  # its own, because a start by the user cancels it
        with self._task.cancel.calling(task.cancel.request):
            try:
                running = pool.replace_launch(safe, task).launch or safe
            except FitroomError:
                task.cancel.check()
                pool.replace_launch(launch, task)  # a slow server is better than none
                raise
        self._watched = _Watched(running, watched.load_s, is_judged=True)
        text = "The expert cache was slower on this computer, so this model now runs without it."
        self.notice.publish(SpeedNotice("cache_off", text, running, self._duel_offer(running)))

    def _is_still_idle(self, launch: Launch) -> bool:
        state = self._pool.server.state.value
        activity = self._pool.server.activity()
        if state.launch is not launch or state.phase is not Phase.READY or self._pool.pending.value:
            return False
        roster = self._pool.roster
        if any(map(roster.requests, roster.residents)):  # the other models are unloaded too
            return False
        counted = self._watched.last_work[0]
        return activity is not None and not activity.requests and activity.answered == counted

    def _duel_offer(self, launch: Launch) -> float | None:
        """Its length, the first time for a model."""
        is_first = claim_duel_offer(self._pool.workspace, launch)
        return duel_seconds(launch, self._watched.load_s) if is_first else None


def _drafting_luck(answer: Timings, draft_tokens: int) -> float:
    """How much faster than planned this text is to write with MTP, whatever the placement."""
    if answer.acceptance is None:
        return 1.0
    planned = sum(DRAFT_CHANCE**position for position in range(draft_tokens + 1))
    return (1 + answer.acceptance * draft_tokens) / planned
