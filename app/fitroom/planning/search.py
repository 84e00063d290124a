"""Tries the settings that the options leave open, each in its best layout, and picks one."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from fitroom.core.calibration import Observation
from fitroom.core.options import Aim
from fitroom.core.plan import Verdict
from fitroom.planning import caches
from fitroom.planning.accountant import Accountant
from fitroom.planning.decode import Decode, decode_time
from fitroom.planning.devices import gpu_groups
from fitroom.planning.expert_cache import cache_card, is_proven_on, place_with_cache, ram_obstacle
from fitroom.planning.inputs import BufferSettings, Layout, PlanInputs, processor_only
from fitroom.planning.learning import Experience, Factors
from fitroom.planning.ledger import Ledger, total_mib
from fitroom.planning.loading import ram_left_mib, residence_of
from fitroom.planning.placement import place_regardless, place_whole, place_with_overflow
from fitroom.planning.prefill import prefill_seconds
from fitroom.planning.supported import kv_obstacle, mtp_obstacle

CONTEXTS = {Aim.CHAT: 32_768, Aim.AGENT: 131_072}
LEAST_AGENT_CONTEXT = 65_536
UBATCH = 512
DRAFT_TOKENS = 2  # usually the best number; the tuner tries others
_SHORTER_AGENT_CONTEXTS = (98_304, LEAST_AGENT_CONTEXT, 49_152, 32_768)
_LARGE_UBATCH = 2048
_LARGEST_UBATCH = 4096
_MIDDLE_UBATCH = 1024
# The mean turn: tokens read, and tokens written. Now and then a chat's has a pasted file.
_TURNS = {Aim.CHAT: (1500, 500), Aim.AGENT: (4000, 400)}
_LONG_WAIT = 0.2  # for its prompt, over the time of its answer
_USUAL_FILL = 0.25  # of the context, at that turn
_WORTHWHILE = 1.02  # what a departure from the plainest settings must gain
_WORTHWHILE_MTP = 1.06  # more, because prose accepts fewer drafts than we assume
_WORTHWHILE_CACHE = 1.12  # in the speed of answers, until it has been measured
_CLEARLY_BETTER = 1.15  # what an estimate must gain besides, to displace a measurement
_ANSWER_TOKENS = 1024


class Candidate(NamedTuple):
    settings: BufferSettings
    layout: Layout
    ledger: Ledger
    decode: Decode  # before correction
    factors: Factors
    decode_tps: float  # corrected estimates, which compare fairly with another candidate's
    prefill_tps: float
    seen: Observation | None  # its own measurement

    def as_measured(self) -> "Candidate":
        """With its measured speeds, where it has any."""
        if self.seen is None:
            return self
        prefill_tps = self.seen.prefill_tps or self.prefill_tps
        return self._replace(decode_tps=self.seen.decode_tps, prefill_tps=prefill_tps)


class PlanSearch:
    def __init__(self, inputs: PlanInputs) -> None:
        self.inputs = inputs
        self.experience = Experience(inputs)
        groups = gpu_groups(inputs.machine, inputs.options)
        required = inputs.required_gpus
        self._gpu_groups = [group for group in groups if required <= {gpu.id for gpu in group}]
        self._largest_first = sorted(
            self._gpu_groups, key=lambda t: -sum(gpu.free_mib for gpu in t)
        )
        self.cache_card = cache_card(inputs)
        self.gains: dict[str, float] = {}  # in the speed of answers, by the step that was tried
        self._tried: dict[BufferSettings, Candidate] = {}

    def best(self) -> Candidate:
        """What has been measured stays, unless something else is known to be clearly better."""
        estimated = self.best_by_estimates
        if not self.experience.own:
            return estimated
        measured = [c for c in map(self.evaluate, self._open_settings()) if c.seen]
        if not estimated.seen and not any(map(self._was_our_choice, measured)):
            return estimated
        winner = min(measured, key=lambda candidate: self._badness(candidate.as_measured()))
        # The cache is the one that has to prove itself.
        falls_back = winner.settings.expert_cache and not estimated.settings.expert_cache
        handicap = 1 if falls_back else _CLEARLY_BETTER
        outdone = self._badness(estimated, handicap) < self._badness(winner)
        return estimated if outdone and not estimated.seen else winner

    @cached_property
    def best_by_estimates(self) -> Candidate:
        """Start from the smallest settings, and take each step up that pays for its memory.

        No step may cost a verdict, so more memory can never make the verdict worse.
        """
        best = self._start
        for step in self._steps_up():
            if self._is_promising(step, best):
                tried = self.evaluate(best.settings._replace(**step))
                self.gains |= dict.fromkeys(step, tried.decode_tps / best.decode_tps)
                best = min(best, tried, key=self._badness)
        return best

    def evaluate(self, settings: BufferSettings) -> Candidate:
        if settings not in self._tried:
            if not settings.expert_cache:
                first, *others = self._layouts(settings)
                found = min(first, *others, key=self._badness) if others else first
            elif not (cached := self.with_cache(settings)) or ram_obstacle(
                self.inputs, cached.ledger
            ):
                found = self.evaluate(settings._replace(expert_cache=False))
            else:
                found = cached
            self._tried[settings] = found
        return self._tried[settings]

    def with_cache(self, settings: BufferSettings) -> Candidate | None:
        """Whatever it asks of RAM. None where the card has no room for one."""
        accountant = Accountant(self.inputs, settings._replace(expert_cache=True))
        layout = self.cache_card and place_with_cache(accountant, self.cache_card)
        return self._candidate(accountant, layout) if layout else None

    def verdict_at(self, context: int) -> Verdict:
        """The best that any open settings give, which is that of the smallest."""
        return self.evaluate(self._smallest(context)).ledger.verdict

    def crowds(self, candidate: Candidate) -> bool:
        """The user's placement may eat into the reserve, but our own choices may not add to it."""
        return self.inputs.user_placed and any(
            total_mib(parts) > gpu.free_mib - self.inputs.reserve_mib
            for gpu, parts in zip(candidate.ledger.devices, candidate.ledger.gpus, strict=True)
        )

    def wanted_context(self) -> int:
        options = self.inputs.options
        longest = self.inputs.shape.context_length
        wanted = max(CONTEXTS[options.aim], caches.cells(options.depth + _ANSWER_TOKENS))
        return options.context or min(wanted, longest or wanted, options.kv_pool or wanted)

    @cached_property
    def _start(self) -> Candidate:
        return self.evaluate(self._smallest(self._context()))

    def _open_settings(self) -> list[BufferSettings]:
        found = [self._start.settings]
        for step in self._steps_up():
            found += [settings._replace(**step) for settings in found]
        return list(dict.fromkeys(found))

    def _is_promising(self, step: dict[str, Any], so_far: Candidate) -> bool:
        if "expert_cache" in step:
            return self.cache_card is not None and is_proven_on(self.cache_card)
        # Which other size is worth a try depends on how the large one did.
        if step.get("ubatch") == _LARGEST_UBATCH:
            read, written = _TURNS[self.inputs.options.aim]
            waits = read / so_far.prefill_tps > _LONG_WAIT * written / so_far.decode_tps
            return waits and so_far.settings.ubatch == _LARGE_UBATCH
        return step.get("ubatch") != _MIDDLE_UBATCH or so_far.settings.ubatch == UBATCH

    def _was_our_choice(self, measured: Candidate) -> bool:
        """A user who measures settings of their own has not chosen them for every other plan."""
        then = measured.seen.set_by_user if measured.seen else ()
        tried_the_cache = {"moe_cache_mib"} if measured.settings.expert_cache else set()
        return set(then) <= {*self.inputs.set_by_user, *tried_the_cache}

    def _context(self) -> int:
        inputs = self.inputs
        wanted = self.wanted_context()
        if inputs.options.context or inputs.options.aim is Aim.CHAT:
            return wanted
        shorter = [n for n in _SHORTER_AGENT_CONTEXTS if inputs.options.depth < n < wanted]
        # Layers in RAM slow a dense model severalfold, which costs an agent more than context.
        if not inputs.sums.expert_names and self._gpu_groups:
            for context in (wanted, *(n for n in shorter if n >= LEAST_AGENT_CONTEXT)):
                if self.verdict_at(context) is Verdict.GPU:
                    return context
        return next((n for n in (wanted, *shorter) if self.verdict_at(n).in_memory), wanted)

    def _smallest(self, context: int) -> BufferSettings:
        inputs = self.inputs
        options = self.inputs.options
        kv = options.kv or ("q8_0" if inputs.shape.modelled and not kv_obstacle(inputs) else "f16")
        ubatch = options.ubatch or self._within_batch(UBATCH)
        return BufferSettings(context, options.slots or 1, kv, ubatch, options.mtp or 0)

    def _within_batch(self, ubatch: int) -> int:
        return min(ubatch, self.inputs.options.batch or ubatch)

    def _steps_up(self) -> Iterator[dict[str, Any]]:
        inputs = self.inputs
        options = self.inputs.options
        layout = self._start.layout
        # A larger buffer pushes weights into RAM, which a chat's prompts are not worth filling.
        affords = options.aim is Aim.AGENT or ram_left_mib(inputs, self._start.ledger) > 0
        sends_weights = not options.ubatch and layout.gpus and layout.uses_ram and affords
        if sends_weights:
            yield {"ubatch": self._within_batch(_LARGE_UBATCH)}
        if options.mtp is None and not mtp_obstacle(self.inputs):
            yield {"draft_tokens": DRAFT_TOKENS}
        refused = inputs.sums.key in inputs.calibration.cache_refused
        if self.cache_card and layout.gpus and layout.experts_in_ram and not refused:
            yield {"expert_cache": True}
        for ubatch in (_LARGEST_UBATCH, _MIDDLE_UBATCH) if sends_weights else ():
            yield {"ubatch": self._within_batch(ubatch)}
        if not options.kv:
            yield {"kv": "f16"}

    def _layouts(self, settings: BufferSettings) -> Iterator[Candidate]:
        """The fewest GPUs that hold everything; or else as many as can help, and RAM."""
        accountant = Accountant(self.inputs, settings)
        whole = (place_whole(accountant, group) for group in self._gpu_groups)
        overflowing = (place_with_overflow(accountant, group) for group in self._largest_first)
        layout = next(filter(None, chain(whole, overflowing)), None)
        if not layout and self._gpu_groups and self.inputs.user_placed:
            layout = place_regardless(accountant, self._largest_first[0])
        if layout:
            candidate = self._candidate(accountant, layout)
            settled = candidate.ledger.verdict.in_memory or self.inputs.user_placed
            if settled or not layout.pins_mapping:
                yield candidate
            if settled:
                return
        yield self._candidate(accountant, processor_only(self.inputs.sums))

    def _candidate(self, accountant: Accountant, layout: Layout) -> Candidate:
        inputs = self.inputs
        settings = accountant.settings
        ledger = accountant.ledger(layout)
        residence = residence_of(inputs, layout, ledger)
        decode = decode_time(inputs, settings, layout, residence)
        prefill = prefill_seconds(inputs, settings, layout, residence, inputs.options.depth)
        drafts = settings.draft_tokens > 0
        caches_experts = layout.cache_mib > 0
        factors = self.experience.factors(decode.processor_share, drafts, caches_experts)
        speeds = factors.decode / decode.seconds, factors.prefill / prefill
        seen = self.experience.exact(settings, layout, decode.cache_cpu_share)
        return Candidate(settings, layout, ledger, decode, factors, *speeds, seen)

    def _badness(self, candidate: Candidate, handicap: float = 1) -> tuple[int, bool, float]:
        settings = candidate.settings
        ledger = candidate.ledger
        if ledger.verdict is Verdict.NO:
            return ledger.verdict.rank, False, ledger.missing_mib
        if self.crowds(candidate):
            return ledger.verdict.rank, True, sum(map(total_mib, ledger.gpus))
        read, written = _TURNS[self.inputs.options.aim]
        deeper = max(settings.context * _USUAL_FILL - self.inputs.options.depth, 0)
        slowing = 1 + deeper * candidate.decode.seconds_per_depth / candidate.decode.seconds
        token_seconds = slowing / candidate.decode_tps
        if settings.expert_cache and not self.experience.of_the_cache:
            token_seconds *= _WORTHWHILE_CACHE
        turn_seconds = read / candidate.prefill_tps + written * token_seconds
        departures = (settings.kv != "f16") + (settings.ubatch != UBATCH)
        departures += settings.ubatch > _LARGE_UBATCH
        doubt = handicap * (_WORTHWHILE_MTP if settings.draft_tokens else 1)
        return ledger.verdict.rank, False, turn_seconds * _WORTHWHILE**departures * doubt
