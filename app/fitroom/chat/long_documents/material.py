"""What a model is given with a question, in place of the documents that are not sent whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fitroom.chat.conversation import Coverage, Message, Passage, last_question
from fitroom.chat.long_documents.passages import quoted
from fitroom.chat.prompt import estimate_tokens

MOST_TOKENS = 4096  # of passages for one question: more would cost time, and seldom help
_ANSWER_SHARE = 0.25  # of the context is kept for the answer
_LEAST_SHARE = 0.25  # A chat that leaves less than this share of the context is full.
_MOST_ANSWER_TOKENS = 8192
NO_QUESTION = "Say what this text is about."
_FOUND = (
    "A search found these passages. They are only parts of the text, so if they do not hold the "
    "answer, say so."
)


@dataclass(frozen=True)
class Material:
    text: str
    coverage: Coverage
    sources: tuple[Passage, ...] = ()

    def added_to(self, sent: Sequence[Message]) -> list[Message]:
        """Put it before the last question.

        Earlier questions are sent without theirs, so that it never piles up, and the start of the
        prompt stays the same from one turn to the next.
        """
        at = last_question(sent)
        question = sent[at].content.strip() or NO_QUESTION
        content = f"{self.text}\n\nAnswer in the language of this request:\n{question}"
        return [*sent[:at], replace(sent[at], content=content), *sent[at + 1 :]]

    def followed_by(self, other: "Material") -> "Material":
        """Join notes on some documents with the passages that were found in others."""
        tokens = self.coverage.tokens + other.coverage.tokens
        coverage = replace(self.coverage, tokens=tokens, excerpts=other.coverage.excerpts)
        return Material(f"{self.text}\n\n{other.text}", coverage, other.sources)


def room_for_material(context: int, used_tokens: int) -> int:
    """Return the tokens that the rest of the prompt and an answer leave free."""
    answer_tokens = min(context * _ANSWER_SHARE, _MOST_ANSWER_TOKENS)
    least = min(context * _LEAST_SHARE, MOST_TOKENS / 2)
    return int(max(context - used_tokens - answer_tokens, least))


def best_passages(ranked: Sequence[Passage], room: int, count: Callable[[str], int]) -> Material:
    """Return as many of the first passages as fit in `room` tokens, and at least one."""
    size = len(ranked)
    while size > 1 and estimate_tokens(_found(ranked[:size])) > 1.5 * room:
        size -= 1
    tokens = count(_found(ranked[:size]))
    while size > 1 and tokens > room:
        size = max(min(size - 1, round(size * room / tokens)), 1)
        tokens = count(_found(ranked[:size]))
    chosen = tuple(ranked[:size])
    excerpts = tuple(passage.excerpt for passage in chosen)
    return Material(_found(chosen), Coverage(tokens, excerpts), chosen)


def _found(ranked: Sequence[Passage]) -> str:
    """The best come last, since a model attends most to what is next to the question.

    Passages that follow each other in the text stay together, in their order.
    """
    runs: list[list[Passage]] = []
    for passage in sorted(ranked, key=lambda each: (each.excerpt.digest, each.excerpt.start)):
        before = runs[-1][-1].excerpt if runs else None
        at = passage.excerpt
        if before and (before.digest, before.stop) == (at.digest, at.start):
            runs[-1].append(passage)
        else:
            runs.append([passage])
    ranks = {passage.excerpt: rank for rank, passage in enumerate(ranked)}
    runs.sort(key=lambda run: min(ranks[passage.excerpt] for passage in run), reverse=True)
    return f"{_FOUND}\n{quoted([passage for run in runs for passage in run])}"
