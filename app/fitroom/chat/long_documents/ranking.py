"""Turns a question and the turns before it into queries, and their results into one order."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fitroom.chat.conversation import Message, Role

CANDIDATES = 40  # the results that are taken of each query
_MAX_QUERY_CHARS = 2000
_EARLIER_QUESTIONS = 3
_MAX_ITEMS = 8
_QUESTION_TERMS = 24
_LESSER_TERMS = 6
_FUSION_OFFSET = 2  # In reciprocal rank fusion, a small one lets each list's best come early.
_LIST_ITEM = re.compile(r"^(?:\d{1,2}[.)、]|[-*•]|#+) ?(\S.*)", re.MULTILINE)
_CLAUSE_END = re.compile(r"[.;:,!?]\s|[。；：，、！？\n]| and | or ")


@dataclass(frozen=True)
class Query:
    """With a weight of 1/2, a query's n-th result ranks as the question's own 2n-th."""

    text: str
    weight: float = 1

    @property
    def most_terms(self) -> int:
        """A follow-up has many lesser queries, which must all be quick."""
        return _QUESTION_TERMS if self.weight == 1 else _LESSER_TERMS


def queries_for(branch: Sequence[Message]) -> list[Query]:
    """Return the queries for the last message, which is a question.

    A follow-up such as "and the second one?" names nothing. So the earlier questions are searched
    with it, and so is each thing that their answers listed. The question's own best passages
    still come first, in case it starts a new subject.
    """
    question = _shortened(branch[-1].content)
    queries = [Query(question)]
    earlier = [message for message in branch[:-1] if message.content.strip()]
    questions = [message.content for message in earlier if message.role is Role.USER]
    for age, text in enumerate(reversed(questions[-_EARLIER_QUESTIONS:]), 1):
        queries.append(Query(f"{question}\n{_shortened(text)}", 1 / (1 + age)))
    answers = [message.content for message in earlier if message.role is Role.ASSISTANT]
    recent = [_shortened(text) for text in reversed(answers[-_EARLIER_QUESTIONS:])]
    if recent:
        queries.append(Query(f"{question}\n{recent[0]}", 1 / 2))
        lists = [_LIST_ITEM.findall(text) for text in recent]
        items = next(filter(None, lists), None) or _CLAUSE_END.split(recent[0])
        queries += [Query(item, 1 / 3) for item in items[:_MAX_ITEMS]]
    return [query for query in queries if query.text.strip()]


def _shortened(text: str) -> str:
    """Keep both ends of a long message, since its question is at one of them."""
    half = _MAX_QUERY_CHARS // 2
    return text if len(text) <= _MAX_QUERY_CHARS else f"{text[:half]}\n{text[-half:]}"


def fused(*rankings: Sequence[int]) -> list[int]:
    """Merge the results that different methods gave for one query, by reciprocal rank fusion."""
    scores: defaultdict[int, float] = defaultdict(float)
    for ranking in rankings:
        for rank, number in enumerate(ranking):
            scores[number] += 1 / (_FUSION_OFFSET + rank)
    return sorted(scores, key=scores.__getitem__, reverse=True)


def merged(queries: Sequence[Query], results: Sequence[Sequence[int]], passages: int) -> list[int]:
    """Interleave the results of the queries by their weights.

    Where they are few, the passages around them follow, and then the start of the text.
    """
    places: dict[int, float] = {}
    for query, result in zip(queries, results, strict=True):
        for rank, number in enumerate(result, 1):
            place = rank / query.weight
            places[number] = min(place, places.get(number, place))
    found = sorted(places, key=places.__getitem__)
    around = (number + step for number in found for step in (1, -1))
    order = dict.fromkeys([*found, *around, *range(CANDIDATES)])
    return [number for number in order if 0 <= number < passages][:CANDIDATES]
