"""Matches a user's regular expression against tensor names, in bounded time."""

import functools
import re
import time

_LONGEST_NAME = 64  # the engine's limit
_MOST_PATHS = 4 * _LONGEST_NAME**4  # four repeats and a few alternatives
_MOST_NESTING = 20
_MOST_SECONDS = 0.1  # of processor time; a usual pattern takes a hundredth of that
# What the engine's dialect and Python's read alike.
_TOKEN = re.compile(
    r"""(?P<repeat>(?:[*+?]|\{[0-9]{1,2}(?:,[0-9]{0,2})?\})\??)
    | (?P<open>\((?:\?[:=!]|(?!\?))) | (?P<close>\)) | (?P<bar>\|)
    | \[(?!\^?\]|[^\]]*(?:--|&&|~~|\|\|))(?:\\.|[^\][\\])+\]
    | \\[^0-9A-Za-z] | \\[bBdDsSwW] | [^\\[({]""",
    re.VERBOSE,
)
_INVALID = "it is not a valid pattern"
_TOO_SLOW = "it would take too long to match"


@functools.lru_cache(maxsize=512)  # every quant of a model has the same names
def matching(pattern: str, names: tuple[str, ...]) -> frozenset[str] | str:
    """The names that it is found in, or else why it cannot be used."""
    fault = _fault(pattern)
    if fault:
        return fault
    try:
        search = re.compile(pattern).search
    except re.error:
        return _INVALID
    found = set()
    deadline = time.thread_time() + _MOST_SECONDS
    for name in names:
        if search(name[:_LONGEST_NAME]):
            found.add(name)
        if time.thread_time() > deadline:
            return _TOO_SLOW
    return frozenset(found)


def _fault(pattern: str) -> str | None:
    """A search cannot be interrupted, so first count the paths that it could backtrack through."""
    outer: list[tuple[int, int]] = []
    # The paths through a group's earlier alternatives, through this one, and through its last item.
    earlier = 0
    before = 1
    last = 1
    position = 0
    while position < len(pattern):
        token = _TOKEN.match(pattern, position)
        if not token:
            return _INVALID
        position = token.end()
        if token.lastgroup == "repeat":
            if token[0][0] != "?" and last > 1:
                return _TOO_SLOW
            last = last + 1 if token[0][0] == "?" else _LONGEST_NAME
        elif token.lastgroup == "open":
            outer.append((earlier, before * last))
            earlier = 0
            before = 1
            last = 1
        elif token.lastgroup == "bar":
            earlier = earlier + before * last
            before = 1
            last = 1
        elif token.lastgroup == "close" and outer:
            last = earlier + before * last
            earlier, before = outer.pop()
        else:
            before = before * last
            last = 1
        if len(outer) > _MOST_NESTING or earlier + before * last > _MOST_PATHS:
            return _TOO_SLOW
    return None
