"""Bold and italics in scripts without spaces, and asterisks that are arithmetic."""

import re
from unicodedata import east_asian_width

from markdown_it.rules_inline import StateInline, emphasis, strikethrough

_LITERAL = re.compile(
    r"(?<=[0-9A-Za-z])\*(?=[0-9A-Za-z])|(?<=[0-9a-z])\*\*(?=[0-9])|\b__[a-z]+(_[a-z]+)*__\b"
    r"|(?<=\b[a-z])\*\*(?=[a-z]\b)"
)


def emphasis_rule(state: StateInline, silent: bool) -> bool:
    """CommonMark wants a space beside **「this」**, which Chinese and Japanese never have."""
    start, count, mark = state.pos, len(state.delimiters), state.src[state.pos]
    if silent or mark not in "*_~":
        return False
    is_open = any(each.marker == ord(mark) and each.open for each in state.delimiters[-2:])
    if (literal := _LITERAL.match(state.src, start, state.posMax)) and not (
        is_open and len(literal.group()) == 2 and not state.src[start - 1].isdigit()
    ):
        state.pending += literal.group()
        state.pos = literal.end()
        return True
    if not (emphasis.tokenize(state, silent) or strikethrough.tokenize(state, silent)):
        return False
    before = state.src[start - 1] if start else " "
    after = state.src[state.pos] if state.pos < state.posMax else " "
    joined = mark != "_" and (_joins_marks(before) or _joins_marks(after))
    ends_label = state.pos - start > 1 and before in ':.!?"”'  # as in **Note:**text
    for delimiter in state.delimiters[count:]:
        delimiter.open |= joined and not after.isspace()
        delimiter.close |= (joined or ends_label) and not before.isspace()
    return True


def _joins_marks(letter: str) -> bool:
    return not letter.isascii() and (letter.isalpha() or east_asian_width(letter) in "WF")
