"""Finds words in an open chat, without regard to case or accents."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from fitroom.chat.conversation import Role, Turn

_MARKUP = re.compile(r"\*\*|`|\]\(https?://[^)\s]*\)")  # in the source, but not on the screen
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
MAX_HITS = 10_000


class Hit(NamedTuple):
    turn: int
    number: int  # among the hits of its message


def pattern_for(phrases: Sequence[str]) -> re.Pattern[str] | None:
    wanted = sorted((folded(phrase) for phrase in phrases if phrase.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, wanted))) if wanted else None


def folded(text: str) -> str:
    """Each character keeps its place as Qt counts places, in which an emoji takes two."""
    return _NOT_ASCII.sub(lambda found: _folded_letter(found[0]), text).lower()


@cache
def _folded_letter(letter: str) -> str:
    beyond = ord(letter) - 0x10000
    if beyond >= 0:
        return chr(0xD800 + (beyond >> 10)) + chr(0xDC00 + (beyond & 0x3FF))
    base, *marks = list(unicodedata.normalize("NFD", letter))
    return base if all("\u0300" <= mark <= "\u036f" for mark in marks) else letter


def hits_in(turns: Sequence[Turn], pattern: re.Pattern[str]) -> list[Hit]:
    hits: list[Hit] = []
    for index, turn in enumerate(turns):
        text = turn.message.content
        shown = text if turn.message.role is Role.USER else _MARKUP.sub("", text)
        hits += (Hit(index, number) for number in range(len(pattern.findall(folded(shown)))))
        if len(hits) >= MAX_HITS:
            break
    return hits[:MAX_HITS]
