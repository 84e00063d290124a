"""Fenced code as models write it: it runs to its closing fence, however its lines are indented."""

import re

from markdown_it.rules_block import StateBlock

FENCE = re.compile(r"(`{3,}(?=[^`]*$)|~{3,})\s*(.*)")
_AFTER_WORDS = re.compile(r"((?:\*\*)?[^\W\d_](?:(?!```).)*[:：](?:\*\*)?) *(```[\w+#-]+)")
_HOLD_FENCES = ("markdown", "md")


def line_text(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def fence_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """The token's `meta` has, for each line of code, the earlier ones that its reading needs."""
    text = line_text(state, start)
    lead = _AFTER_WORDS.fullmatch(text) if "```" in text else None  # as in Run this: ```sh
    if state.is_code_block(start) or not (opening := FENCE.fullmatch(lead[2] if lead else text)):
        return False
    if silent:
        return True
    if lead:
        state.push("paragraph_open", "p", 1).map = [start, start + 1]
        words = state.push("inline", "", 0)
        words.content, words.children = lead[1], []
        state.push("paragraph_close", "p", -1)
    (marks, info), indent = opening.groups(), state.sCount[start]
    inner: list[int] = []  # the fences that are open inside a Markdown example
    needs: dict[int, tuple[int, ...]] = {}
    number = start + 1
    while number < end:
        needs[number] = tuple(inner)
        fence = FENCE.fullmatch(line_text(state, number))
        if fence and fence[1].startswith(marks) and state.sCount[number] < indent + 4:
            if not (fence[2] or inner):
                break
            if not fence[2]:
                inner.pop()
            elif info.lower() in _HOLD_FENCES:
                inner.append(number)
        number += 1
    written = [line for line in range(start + 1, number) if not state.isEmpty(line)]
    if any(state.sCount[line] < indent for line in written):
        indent = min(indent, state.sCount[written[0]])
        needs = {line: tuple(sorted({written[0], *earlier})) for line, earlier in needs.items()}
    token = state.push("fence", "code", 0)
    token.info, token.content = info, state.getLines(start + 1, number, max(indent, 0), True)
    state.line = min(number + 1, end)
    token.map, token.meta = [start, state.line], {"needs": needs}
    return True
