"""Tables as models write them: a pipe in code or a formula is text, and no cell is ever dropped."""

import re

from markdown_it.rules_block import StateBlock

from fitroom.chat.markdown.fence_rule import line_text
from fitroom.chat.markdown.math_rules import formula_at

_RULER = re.compile(r"\|?\s*:?-+:?\s*(\|\s*:?-+:?\s*)*\|?")
_MARKS = re.compile(r"(`+).+?\1|\\.|[$|]")
_PIPE = re.compile(r"(?<!\\)\|")


def table_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    if start + 2 > end or state.sCount[start + 1] < state.blkIndent:
        return False
    head, ruler = line_text(state, start), line_text(state, start + 1)
    if "|" not in ruler or "|" not in head or not _RULER.fullmatch(ruler):
        return False
    aligns = [_alignment(part.strip()) for part in ruler.strip("|").split("|")]
    if silent:
        return True
    # The head decides: a model often miscounts the dashes of a wide table.
    columns = len(_split(head, len(aligns)))
    aligns = (aligns + ["left"] * columns)[:columns]
    state.push("table_open", "table", 1).map = [start, end]
    _push_row(state, start, aligns)
    number, enders = start + 2, state.md.block.ruler.getRules("blockquote")
    while number < end and line_text(state, number) and state.sCount[number] >= state.blkIndent:
        is_prose = head.startswith("|") and "|" not in line_text(state, number)
        if is_prose or any(ender(state, number, end, True) for ender in enders):
            break
        _push_row(state, number, aligns)
        number += 1
    state.push("table_close", "table", -1)
    state.line = number
    return True


def _alignment(dashes: str) -> str:
    return "left" if not dashes.endswith(":") else "center" if dashes[0] == ":" else "right"


def _push_row(state: StateBlock, number: int, aligns: list[str]) -> None:
    cells, last = _split(line_text(state, number), len(aligns)), len(aligns) - 1
    cells = [*cells[:last], *[""] * (last - len(cells)), "|".join(cells[last:])]
    state.push("tr_open", "tr", 1).map = [number, number + 1]
    for text, align in zip(cells, aligns, strict=True):
        cell = state.push("inline", "", 0)
        cell.content, cell.info, cell.children = text.strip(), align, []
    state.push("tr_close", "tr", -1)


def _split(row: str, columns: int) -> list[str]:
    row = re.sub(r"^\||(?<!\\)\|$", "", row)
    cells, at = [""], 0
    while mark := _MARKS.search(row, at):
        cells[-1] += row[at : mark.start()]
        text = (formula_at(row, mark.start(), len(row)) or mark).group()
        at = mark.start() + len(text)
        if text == "|":
            cells.append("")
        else:  # in a formula, two of \| are the bars of a norm
            is_norm = text[0] != "`" and text.count("\\|") % 2 == 0
            cells[-1] += text if is_norm else text.replace("\\|", "|")
    cells[-1] += row[at:]
    # A stray backtick or dollar in each of two cells is no reason to join them.
    plain = _PIPE.split(row)
    return plain if len(cells) != columns and len(plain) == columns else cells
