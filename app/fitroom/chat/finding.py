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
    """Return a pattern that matches any of the phrases in folded text, or None for no phrase."""
    wanted = sorted((folded(phrase) for phrase in phrases if phrase.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, wanted))) if wanted else None


def folded(text: str) -> str:
    """Remove case and accents from text.

    Each character keeps its position as Qt counts positions, where an emoji takes two.
    """
    return _NOT_ASCII.sub(lambda found: _folded_letter(found[0]), text).lower()


@cache
def _folded_letter(letter: str) -> str:
    offset = ord(letter) - 0x10000
    if offset >= 0:  # split it into a UTF-16 surrogate pair
        return chr(0xD800 + (offset >> 10)) + chr(0xDC00 + (offset & 0x3FF))
    base, *marks = list(unicodedata.normalize("NFD", letter))
    return base if all("\u0300" <= mark <= "\u036f" for mark in marks) else letter


def hits_in(turns: Sequence[Turn], pattern: re.Pattern[str]) -> list[Hit]:
    """Return the pattern's matches in the visible text of the turns, up to MAX_HITS."""
    hits: list[Hit] = []
    for index, turn in enumerate(turns):
        text = turn.message.content
        shown = text if turn.message.role is Role.USER else _MARKUP.sub("", text)
        count = len(pattern.findall(folded(shown)))
        hits.extend(Hit(index, number) for number in range(count))
        if len(hits) >= MAX_HITS:
            break
    return hits[:MAX_HITS]
