"""Tries the settings that the wishes leave open, each in its best layout, and picks one."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from fitroom.domain.plan import Verdict
from fitroom.domain.wishes import Aim
from fitroom.planning import caches
from fitroom.planning.decode import Decode, decode_time
from fitroom.planning.devices import teams
from fitroom.planning.job import Job, Layout, Settings, processor_only
from fitroom.planning.learning import Experience, Factors
from fitroom.planning.ledger import Accountant, Ledger
from fitroom.planning.placement import place
from fitroom.planning.prefill import prefill_seconds
from fitroom.planning.supported import can_quantise_kv, mtp_obstacle

CONTEXTS = {Aim.CHAT: 32_768, Aim.AGENT: 131_072}
LEAST_AGENT_CONTEXT = 65_536
UBATCH = 512
_SHORTER_AGENT_CONTEXTS = (98_304, LEAST_AGENT_CONTEXT, 49_152, 32_768)
_AGENT_UBATCH = 2048
_DRAFT_TOKENS = 2  # usually the best number; the tuner tries others
_TURNS = {Aim.CHAT: (100, 500), Aim.AGENT: (4000, 400)}  # tokens read, and tokens written
_WORTHWHILE = 1.02  # what a departure from the plainest settings must gain
_ANSWER_TOKENS = 1024


class Candidate(NamedTuple):
    settings: Settings
    layout: Layout
    ledger: Ledger
    decode: Decode  # before correction
    factors: Factors
    decode_tps: float
    prefill_tps: float


class Search:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.experience = Experience(job)
        self._teams = teams(job.machine, job.wishes)
        self._tried: dict[Settings, Candidate] = {}

    def best(self) -> Candidate:
        """The best verdict comes first, so that more memory can never make it worse."""
        return min(map(self.evaluate, self._options(self._context())), key=self._badness)

    def evaluate(self, settings: Settings) -> Candidate:
        if settings not in self._tried:
            self._tried[settings] = min(self._layouts(settings), key=self._badness)
        return self._tried[settings]

    def verdict_at(self, context: int) -> Verdict:
        """The best that any open settings give, which is that of the smallest."""
        return self.evaluate(next(self._options(context))).ledger.verdict

    def wanted_context(self) -> int:
        wishes, longest = self.job.wishes, self.job.shape.context_length
        wanted = max(CONTEXTS[wishes.aim], caches.cells(wishes.depth + _ANSWER_TOKENS))
        return wishes.context or min(wanted, longest or wanted)

    def _context(self) -> int:
        job, wanted = self.job, self.wanted_context()
        if job.wishes.context or job.wishes.aim is Aim.CHAT:
            return wanted
        shorter = [n for n in _SHORTER_AGENT_CONTEXTS if job.wishes.depth < n < wanted]
        # Layers in RAM slow a dense model severalfold, which costs an agent more than context.
        if not job.sums.expert_names and self._teams:
            for context in (wanted, *(n for n in shorter if n >= LEAST_AGENT_CONTEXT)):
                if self.verdict_at(context) is Verdict.GPU:
                    return context
        return next((n for n in (wanted, *shorter) if self.verdict_at(n).in_memory), wanted)

    def _options(self, context: int) -> Iterator[Settings]:
        """Those that need the least memory first."""
        job, wishes = self.job, self.job.wishes
        kvs = ["q8_0", "f16"] if can_quantise_kv(job) and job.shape.modelled else ["f16"]
        drafts = [0] if mtp_obstacle(job) else [0, _DRAFT_TOKENS]
        ubatches = [UBATCH, _AGENT_UBATCH] if wishes.aim is Aim.AGENT and self._teams else [UBATCH]
        for kv, ubatch, draft_tokens in product(
            [wishes.kv] if wishes.kv else kvs,
            [wishes.ubatch] if wishes.ubatch else ubatches,
            drafts if wishes.mtp is None else [wishes.mtp],
        ):
            yield Settings(context, wishes.slots or 1, kv, ubatch, draft_tokens)

    def _layouts(self, settings: Settings) -> Iterator[Candidate]:
        accountant, in_memory = Accountant(self.job, settings), False
        for team in self._teams:
            if layout := place(accountant, team):
                candidate = self._candidate(accountant, layout)
                yield candidate
                if candidate.ledger.verdict is Verdict.GPU:
                    return
                in_memory |= candidate.ledger.verdict.in_memory
        if not in_memory and not (self._teams and self.job.pinned):
            yield self._candidate(accountant, processor_only(self.job.sums))

    def _candidate(self, accountant: Accountant, layout: Layout) -> Candidate:
        job, settings = self.job, accountant.settings
        ledger = accountant.ledger(layout)
        paged_mib = max(-ledger.spare_ram_mib, 0)
        decode = decode_time(job, settings, layout, paged_mib)
        prefill = prefill_seconds(job, settings, layout, job.wishes.depth, paged_mib)
        factors = self.experience.factors(decode.processor_share, settings.draft_tokens > 0)
        speeds = factors.decode / decode.seconds, factors.prefill / prefill
        return Candidate(settings, layout, ledger, decode, factors, *speeds)

    def _badness(self, candidate: Candidate) -> tuple[int, float]:
        settings, ledger = candidate.settings, candidate.ledger
        if ledger.verdict is Verdict.NO:
            return ledger.verdict.rank, ledger.missing_mib
        read, written = _TURNS[self.job.wishes.aim]
        turn_seconds = read / candidate.prefill_tps + written / candidate.decode_tps
        departures = (settings.kv != "f16") + (settings.ubatch != UBATCH)
        departures += settings.draft_tokens > 0
        return ledger.verdict.rank, turn_seconds * _WORTHWHILE**departures
