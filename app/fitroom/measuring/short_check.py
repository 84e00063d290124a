"""A few seconds' test of whether a running llama.cpp computes soundly.

The engine reads a passage, other text that takes the prompt past one micro-batch, and the first
words of the passage again. Almost any trained model then goes on with the passage, whatever its
language or chat template. First we feed it the passage token by token and note its predictions,
and then it writes by itself, which is what exercises speculation. Each prompt extends the one
before, so a recurrent model never has to read anything twice.

Drafts of a copied passage are all right, so it never shows how wrong drafts are taken back. Where
a head or a model drafts, the engine therefore also writes free text, and is then asked at each
token, without drafting, whether it would have chosen that one.

A model that does not pass may only be weak or unusual. So a result condemns a launch only beside a
clearly better result from another launch of the same model.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

from fitroom.core.caller import variables
from fitroom.core.errors import FitroomError
from fitroom.core.server import Endpoint, Launch
from fitroom.core.task import Progress, Task
from fitroom.measuring import prompts
from fitroom.measuring.agreement import Record, compare, record, tokenize, write_greedily
from fitroom.planning.inputs import UBATCH

SWITCH = "FITROOM_CHECK_ANSWERS"
MAX_SECONDS = 10.0
STEP = "Checking the model's answers"

_PASSAGE = (
    "The keeper of the lighthouse wrote in her diary that seven grey seals had come ashore on "
    "Tuesday, that the baker's boat was late again, and that she needed more lamp oil, a ball of "
    "green string and two jars of honey before the winter storms closed the harbour.\n\n"
)
_PASSAGE_TOKENS = 64  # This is about its length, for sizing before there is an engine to ask.
_CUE_TOKENS = 8
_PAST_MICRO_BATCH = 64
_LEAST_LONG_PROMPT = 576  # Faults that grow with the context need some length in any case.
_SHORTEST_PROMPT = 32
_ANSWER_TOKENS = (4, 48)
_READ_SHARE = 1 / 3  # The share of those tokens that is predicted one by one, and not written.
_PROMPT_TIME_SHARE = 0.7
_FREE_TOKENS = (10, 32)
_OPENING = "Last summer my sister and I"
_FILLER_CHARACTERS_PER_TOKEN = 6
_WRITES_NOTHING = ("--embedding", "--rerank")
_SOUND_READING = 0.6
_SOUND_WRITING = 0.6
_SOUND_CONSISTENCY = 0.85
_NEAR_TIE = 0.5  # Rounding can prefer a token that has this share of the top one's probability.
_CLEAR_DRIFT = 0.25
_CLEARLY_MORE = 1.3
_SURE_READING = 0.85


def is_enabled() -> bool:
    """Return whether answers are checked. Simulated cards write noise, so they turn it off."""
    return variables().get(SWITCH, "").strip() != "0"


@dataclass(frozen=True)
class CheckSize:
    prompt_tokens: int
    answer_tokens: int
    free_tokens: int = 0


@dataclass(frozen=True)
class CheckResult:
    predictions: Record
    reading: float  # The mean probability that it gave to the passage's next token.
    writing: float  # The share of its own text that follows the passage.
    consistency: float = 1.0  # The share of its free text that it also chooses without drafting.

    @property
    def passed(self) -> bool:
        # A model that is unsure of the passage, as a two-bit quant is, can leave it by chance.
        least_writing = _SOUND_WRITING if self.reading >= _SURE_READING else _SOUND_WRITING / 2
        return self.knows_the_passage and self.writing >= least_writing and self.is_consistent

    @property
    def knows_the_passage(self) -> bool:
        return self.reading >= _SOUND_READING

    @property
    def is_consistent(self) -> bool:
        return self.consistency >= _SOUND_CONSISTENCY

    @property
    def is_poor(self) -> bool:
        """Whether it is far from passing, and not just short of it."""
        strays = self.reading < _SOUND_READING / 2 or self.writing < _SOUND_WRITING / 2
        return strays or not self.is_consistent

    def is_clearly_better_than(self, other: "CheckResult") -> bool:
        """Return whether the gap to a check of the same size is more than rounding can cause."""
        if self.reading > other.reading * _CLEARLY_MORE:
            if not other.predictions.predictions:
                return self.passed
            drift = compare(self.predictions, other.predictions).drift
            if drift is None or drift >= _CLEAR_DRIFT:
                return True
        if self.consistency - other.consistency > 1 - _SOUND_CONSISTENCY:
            return True
        is_sure = self.passed and self.reading >= _SURE_READING
        return is_sure and other.is_poor


def size_for(launch: Launch, seconds: float = MAX_SECONDS) -> CheckSize | None:
    """Return the longest useful check that takes at most this long by the plan's speeds.

    Return None if the launch writes no answers, or has no time or room for the shortest check.
    """
    plan = launch.plan
    if not launch.engine.traits.tunable or launch.known_shape.purpose != "chat":
        return None
    if any(flag.startswith(_WRITES_NOTHING) for flag in plan.options.raw_flags):
        return None
    if not (plan.decode_tps and plan.prefill_tps):
        return None
    micro_batch = plan.options.ubatch or UBATCH
    fewest, most = _ANSWER_TOKENS
    # Half of the tokens are predicted one by one, and those gain nothing from drafting.
    token_s = (1 + plan.mtp_draft / 2) / plan.decode_tps
    prompt_s = min(seconds * _PROMPT_TIME_SHARE, seconds - fewest * token_s)
    prompt_tokens = min(
        max(micro_batch + _PAST_MICRO_BATCH, _LEAST_LONG_PROMPT),
        int(prompt_s * plan.prefill_tps),
        plan.context - most - _CUE_TOKENS,
    )
    if prompt_tokens < _SHORTEST_PROMPT:
        return None
    affordable = int((seconds - prompt_tokens / plan.prefill_tps) / token_s)
    # Free text is written, read as a new prompt and then predicted, so it costs about twice.
    free_tokens = min(affordable // 4, _FREE_TOKENS[1])
    guesses = any(each.method.drafts_from != "text" for each in plan.speculation)
    if free_tokens < _FREE_TOKENS[0] or not guesses:
        free_tokens = 0
    answer_tokens = max(min(affordable - 2 * free_tokens, most), fewest)
    return CheckSize(prompt_tokens, answer_tokens, free_tokens)


def run_check(endpoint: Endpoint, size: CheckSize, task: Task) -> CheckResult:
    """Run the check. A reply that cannot be read counts as a wrong one."""
    task.report(Progress(STEP))
    quiet = Task(task.cancel)
    before, passage = _text(endpoint, size, quiet)
    text = before + passage
    tokens = tokenize(endpoint, text, quiet)
    lead = len(tokenize(endpoint, before, quiet)) + _CUE_TOKENS
    answer_tokens = min(size.answer_tokens, len(tokens) - lead)
    positions = round(answer_tokens * _READ_SHARE)
    start = lead + positions
    predictions = Record(text, {})
    written = ""
    consistency = 1.0
    try:
        predictions = record(endpoint, text, quiet, lead_tokens=lead, positions=positions)
        ids = [token.id for token in tokens[:start]]
        written = write_greedily(endpoint, ids, answer_tokens - positions, quiet)
        if size.free_tokens:
            consistency = _consistency(endpoint, size.free_tokens, quiet)
    except FitroomError as error:
        written = ""
        # The engine refuses to send garbage that is not valid UTF-8.
        if error.code not in ("server_error", "bad_response"):
            raise
    expected = "".join(str(token.piece) for token in tokens[start : lead + answer_tokens])
    reading = statistics.fmean([chance for chance, _ in _chances(predictions)] or [0])
    return CheckResult(predictions, reading, _likeness(written, expected), consistency)


def _consistency(endpoint: Endpoint, tokens: int, task: Task) -> float:
    opening = [token.id for token in tokenize(endpoint, _OPENING, task)]
    text = _OPENING + write_greedily(endpoint, opening, tokens, task)
    if not text.isascii() or len(tokenize(endpoint, text, task)) < len(opening) + tokens // 2:
        return 1.0  # Such text may split into other tokens than were written, and proves nothing.
    predictions = record(endpoint, text, task, lead_tokens=len(opening), positions=tokens)
    return statistics.fmean(chance >= top * _NEAR_TIE for chance, top in _chances(predictions))


def _text(endpoint: Endpoint, size: CheckSize, task: Task) -> tuple[str, str]:
    """Return what comes before the passage's last appearance, and the passage."""
    room = size.prompt_tokens - _CUE_TOKENS
    # Showing it twice makes even a small model sure. A slow computer has time for only a part.
    copies = 2 if room >= 2 * _PASSAGE_TOKENS else 1
    passage = _cut(endpoint, _PASSAGE, room // copies, task)
    head = passage * copies
    room -= len(tokenize(endpoint, head, task))
    filler = prompts.filler(room * _FILLER_CHARACTERS_PER_TOKEN, seed=3)
    return head + _cut(endpoint, filler, room, task), passage


def _cut(endpoint: Endpoint, text: str, most_tokens: int, task: Task) -> str:
    """Return the start of an ASCII text as a paragraph of at most this many tokens."""
    tokens = tokenize(endpoint, text, task)
    surplus = sum(token.size for token in tokens[max(most_tokens - 2, 0) :])
    start = text[: max(len(text) - surplus, 0)].rstrip()
    return f"{start}\n\n" if start else ""


def _likeness(written: str, expected: str) -> float:
    # A flag of the user's may have limited the answer's length.
    words = expected[: len(written)].split()
    if not words:
        return 0.0
    return SequenceMatcher(None, written.split(), words, autojunk=False).ratio()


def _chances(predictions: Record) -> Iterator[tuple[float, float]]:
    """Yield the probability given to what follows in an ASCII text, and that of the top token."""
    for offset, prediction in predictions.predictions.items():
        rest = predictions.text[offset:]
        candidates = prediction.candidates or {prediction.token: 1.0}
        fitting = (
            chance for token, chance in candidates.items() if token and rest.startswith(token)
        )
        yield sum(fitting), max(candidates.values())
