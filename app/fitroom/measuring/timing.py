"""Times a running engine of any kind."""

import random
import secrets
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from fitroom.core import units
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.measurement import Measurement, Timings
from fitroom.core.plan import Plan
from fitroom.core.server import Endpoint
from fitroom.core.task import Progress, Task
from fitroom.measuring import prompts
from fitroom.measuring.peaks import Peaks, Served, watching_memory
from fitroom.net.chat_api.stream import ChatRequest, posted, stream_chat

T = TypeVar("T")
MIN_CONTEXT = 256
CACHE_WARMUP_TOKENS = 300  # generated tokens, because reading a prompt bypasses the expert cache
_USUAL_CHARACTERS_PER_TOKEN = 3.5
_SAMPLE_CHARACTERS = 400
# The share of the context to use. A text's length in tokens is known only once it has been sent.
_CONTEXT_SHARE = 0.9
_EXTRAS: dict[str, dict[str, Any]] = {
    "llama.cpp": {"ignore_eos": True},
    "vllm": {"ignore_eos": True},
}


@dataclass(frozen=True)
class Method:
    """How to time a model: the number of runs, and the lengths of their prompts and answers."""

    tokens: int = 256
    warmup_tokens: int = 32
    runs: int = 5
    prompt_tokens: int = 512  # read afresh in every run
    depth: int = 0  # tokens in the context before the prompt; read once
    random_vocab: int | None = None  # send random ids below this instead of text; llama.cpp only
    cache_warmup_tokens: int = 0  # of prose and code, to fill an expert cache
    code_edit: bool = False  # the code runs rewrite a file that is in the prompt

    def warmed_for(self, plan: Plan) -> "Method":
        """Return the method with a cache warm-up if the plan has an expert cache."""
        has_cache = bool(plan.options.moe_cache_mib) and not self.random_vocab
        return replace(self, cache_warmup_tokens=CACHE_WARMUP_TOKENS if has_cache else 0)

    def deepest(self, context: int) -> int:
        """Return the greatest depth that leaves room for the prompt and the answer."""
        return max(int(context * _CONTEXT_SHARE) - self.prompt_tokens - self.tokens, 0)

    def within(self, context: int | None) -> "Method":
        """Return the method with its prompt and answer shortened to fit the context."""
        if not context:
            return self
        if context < MIN_CONTEXT:
            message = f"Timing needs a context of at least {MIN_CONTEXT} tokens, not {context}."
            raise FitroomError("context_too_small", message)
        if self.depth > self.deepest(context):
            raise FitroomError(
                "context_too_small",
                f"A context of {units.tokens(context)} has room for a depth of "
                f"{self.deepest(context):,} tokens, not {self.depth:,}. Raise the context.",
            )
        room = int(context * _CONTEXT_SHARE) - self.depth
        tokens = min(self.tokens, max(room - self.prompt_tokens, room // 3))
        prompt_tokens = min(self.prompt_tokens, room - tokens)
        warmup_tokens = min(self.warmup_tokens, tokens)
        return replace(
            self, tokens=tokens, warmup_tokens=warmup_tokens, prompt_tokens=prompt_tokens
        )

    def __str__(self) -> str:
        warmup_tokens = self.warmup_tokens + self.cache_warmup_tokens
        return (
            f"{self.tokens} tokens after a {warmup_tokens}-token warm-up, median of "
            f"{self.runs}, prompts of about {self.prompt_tokens} tokens"
        )


class Stopwatch:
    """Sends a method's requests, and learns the model's characters per token as it goes."""

    def __init__(self, endpoint: Endpoint, task: Task, context: int | None = None) -> None:
        self._endpoint = endpoint
        self._task = task
        self._context = context
        self._characters_per_token = _USUAL_CHARACTERS_PER_TOKEN
        self._history = ""
        # Only llama.cpp can be told not to cache; elsewhere no prompt may start like an old one.
        self._salt = "" if endpoint.dialect == "llama.cpp" else secrets.token_hex(3)

    def warm_up(self, method: Method) -> None:
        if method.random_vocab:
            self._random_completion(
                method, method.warmup_tokens, min(method.prompt_tokens, 32), seed=-1
            )
            return
        sample = min(_SAMPLE_CHARACTERS, method.prompt_tokens * 2, (self._context or 9999) // 3)
        self._chat("Warming up", prompts.prompt(-1, sample), max(method.warmup_tokens, 1), seed=0)
        tokens = method.cache_warmup_tokens // len(prompts.WARMING_REQUESTS)
        if tokens:
            for request in prompts.WARMING_REQUESTS:
                self._chat("Warming up the expert cache", request, tokens, seed=0)

    def fill_context(self, method: Method) -> None:
        """Have the engine read the text that comes before each prompt, and keep it."""
        self._history = ""
        if not method.depth or method.random_vocab:
            return
        for tokens in (min(method.depth, 1024), method.depth):  # the first refines the estimate
            self._history = prompts.filler(int(tokens * self._characters_per_token), seed=-9)
            step = f"Filling the context to {units.tokens(method.depth)}"
            self._chat(step, "Go on.", 1, seed=0)

    def run(self, method: Method, number: int, step: str = "") -> Timings:
        """Run the method's prompt with this number, and return its timings."""
        step = step or f"Timing run {number + 1} of {method.runs}"
        if method.random_vocab:
            self._task.report(Progress(step, number, method.runs))
            return self._random_completion(
                method, method.tokens, method.depth + method.prompt_tokens, number
            )
        characters = int(method.prompt_tokens * self._characters_per_token)
        mark = f"Note {number}{self._salt}. " if self._salt else ""
        prompt = prompts.code_edit if method.code_edit and number % 2 else prompts.prompt
        return self._chat(step, mark + prompt(number, characters), method.tokens, number)

    def _chat(self, step: str, text: str, tokens: int, seed: int) -> Timings:
        extra = dict(_EXTRAS.get(self._endpoint.dialect, {}))
        if self._endpoint.dialect == "llama.cpp":
            extra |= {"cache_prompt": bool(self._history), "seed": seed}
        # The history is an earlier turn, because a recurrent model's cache can be resumed only
        # where a turn ends.
        turns = [("user", self._history), ("assistant", "Noted.")] if self._history else []
        messages = [{"role": role, "content": said} for role, said in (*turns, ("user", text))]
        request = ChatRequest(messages, thinking=False, max_tokens=tokens, extra=extra)
        timings = Timings()
        self._task.report(Progress(step))
        for delta in stream_chat(self._endpoint, request, self._task.cancel):
            timings = delta.timings
            if not delta.progress:
                self._task.report(Progress(step, timings.tokens, tokens))
            elif tokens == 1:
                self._task.report(Progress(step, delta.progress.done, delta.progress.total))
        if timings.prompt_tokens:
            characters = len(self._history) + len(text)
            self._characters_per_token = min(characters / timings.prompt_tokens, 6.0)
        return timings

    def _ask(self, route: str, body: dict[str, Any], reply: type[T]) -> T:
        with posted(self._endpoint, route, body, self._task.cancel) as response:
            try:
                return msgspec.json.decode(response.content, type=reply)
            except msgspec.DecodeError as error:
                raise _no_figures() from error

    @cached_property
    def _plain_tokens(self) -> list[int]:
        """The tokens that a hollow model may write.

        Older builds fail on a token that is not whole UTF-8.
        """
        text = "".join(prompts.REQUESTS) + prompts.filler(20_000, seed=0)
        return sorted({*self._ask("/tokenize", {"content": text}, _Tokens).tokens})

    def _random_completion(
        self, method: Method, tokens: int, prompt_tokens: int, seed: int
    ) -> Timings:
        rng = random.Random(seed)
        body = {
            "prompt": [rng.randrange(method.random_vocab or 1) for _ in range(prompt_tokens)],
            "n_predict": tokens,
            "samplers": ["temperature"],
            "temperature": 1.0,
            "ignore_eos": True,
            "cache_prompt": False,
            "seed": seed + 1,
            "logit_bias": [[token, 100.0] for token in self._plain_tokens],
            "response_fields": ["timings"],
        }
        said = self._ask("/completion", body, _Completion).timings
        return Timings(
            tokens=said.predicted_n,
            prompt_tokens=said.prompt_n,
            decode_tps=said.predicted_per_second,
            prefill_tps=said.prompt_per_second,
            ttft_ms=said.prompt_ms,
            draft_tokens=said.draft_n,
            draft_accepted=said.draft_n_accepted,
        )


class _CompletionTimings(msgspec.Struct):
    prompt_n: int
    prompt_ms: float
    predicted_n: int
    prompt_per_second: float | None = None
    predicted_per_second: float | None = None
    draft_n: int = 0
    draft_n_accepted: int = 0


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Completion(msgspec.Struct):
    timings: _CompletionTimings


def _no_figures() -> FitroomError:
    message = "The engine's answers were too short to time."
    return FitroomError("not_measurable", message, Fix.RETRY)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.median(known) if known else None


def prefill_tps(run: Timings, depth: int = 0) -> float | None:
    """Return the engine's prompt speed, or else derive it from the time to the first token."""
    if run.prefill_tps or depth or not (run.prompt_tokens and run.ttft_ms):
        return run.prefill_tps  # at a depth, how much another engine had cached is unknown
    return run.prompt_tokens / run.ttft_ms * 1000


def summarise(runs: Sequence[Timings], depth: int = 0, peaks: Peaks | None = None) -> Measurement:
    """Combine runs into one measurement, with the medians of their speeds."""
    speeds = [run.decode_tps for run in runs if run.decode_tps]
    if not speeds:
        raise _no_figures()
    drafted = sum(run.draft_tokens for run in runs)
    notes: tuple[str, ...] = ()
    if not any(run.prefill_tps for run in runs):
        notes = ("This engine reports no timings, so Fitroom's clock took them.",)
    if not any(run.prompt_tokens for run in runs):
        notes += (
            "This engine does not count its tokens, so each piece of its answer was taken for one. "
            "If it sends several at once, it is faster than shown.",
        )
    return Measurement(
        decode_tps=statistics.median(speeds),
        prefill_tps=_median(prefill_tps(run, depth) for run in runs),
        ttft_ms=_median(run.ttft_ms for run in runs),
        devices=peaks.devices if peaks else (),
        ram_used_mib=peaks.ram_mib if peaks else None,
        decode_tps_range=(min(speeds), max(speeds)),
        acceptance=sum(run.draft_accepted for run in runs) / drafted if drafted else None,
        depth=depth,
        notes=notes,
    )


def measure_each(
    server: Served, methods: Sequence[Method], task: Task, context: int | None = None
) -> Iterator[tuple[Method, Measurement]]:
    """Warm up once, and yield each method as it was run, with its result."""
    methods = [method.within(context) for method in methods]
    stopwatch = Stopwatch(server.endpoint, task, context)
    stopwatch.warm_up(methods[0])
    for method in methods:
        with watching_memory(server) as peaks:
            stopwatch.fill_context(method)
            runs = [stopwatch.run(method, number) for number in range(method.runs)]
        yield method, summarise(runs, method.depth, peaks)


def measure(server: Served, method: Method, task: Task, context: int | None = None) -> Measurement:
    """Time a server with one method. `context` is its context for each request, in tokens."""
    _, measurement = next(measure_each(server, [method], task, context))
    return measurement
