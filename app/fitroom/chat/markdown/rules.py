"""Parser rules for Markdown as models write it, where that differs from CommonMark.

- Bold and italics work in scripts without spaces, and an asterisk may be arithmetic.
- Fenced code runs to its closing fence, however its lines are indented.
- The backslashes of a Windows path are not escapes.
- In a table, a pipe in code or in a formula is text, and no cell is dropped.
- LaTeX stands between dollars or escaped brackets, and prices and shell variables are not LaTeX.
"""

import re
from functools import partial
from unicodedata import east_asian_width

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis, strikethrough

# Bold and italics.

_LITERAL = re.compile(
    r"(?<=[0-9A-Za-z])\*(?=[0-9A-Za-z])|(?<=[0-9a-z])\*\*(?=[0-9])|\b__[a-z]+(_[a-z]+)*__\b"
    r"|(?<=\b[a-z])\*\*(?=[a-z]\b)"
)


def emphasis_rule(state: StateInline, silent: bool) -> bool:
    """Parse emphasis marks, also where CommonMark would not accept them.

    CommonMark requires a space beside **「this」**, which Chinese and Japanese never have.
    """
    start = state.pos
    count = len(state.delimiters)
    mark = state.src[state.pos]
    if silent or mark not in "*_~":
        return False
    is_open = any(each.marker == ord(mark) and each.open for each in state.delimiters[-2:])
    literal = _LITERAL.match(state.src, start, state.posMax)
    if literal and not (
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


# Fenced code.

FENCE = re.compile(r"(`{3,}(?=[^`]*$)|~{3,})\s*(.*)")
_AFTER_WORDS = re.compile(r"((?:\*\*)?[^\W\d_](?:(?!```).)*[:：](?:\*\*)?) *(```[\w+#-]+)")
_NESTING_LANGUAGES = ("markdown", "md")


def line_text(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def fence_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse fenced code.

    For each line of code, the token's `meta["needs"]` lists the earlier lines that are needed to
    parse it again.
    """
    text = line_text(state, start)
    lead = _AFTER_WORDS.fullmatch(text) if "```" in text else None  # as in Run this: ```sh
    opening = FENCE.fullmatch(lead[2] if lead else text)
    if state.is_code_block(start) or not opening:
        return False
    if silent:
        return True
    if lead:
        state.push("paragraph_open", "p", 1).map = [start, start + 1]
        words = state.push("inline", "", 0)
        words.content = lead[1]
        words.children = []
        state.push("paragraph_close", "p", -1)
    marks, info = opening.groups()
    indent = state.sCount[start]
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
            elif info.lower() in _NESTING_LANGUAGES:
                inner.append(number)
        number += 1
    written = [line for line in range(start + 1, number) if not state.isEmpty(line)]
    if any(state.sCount[line] < indent for line in written):
        indent = min(indent, state.sCount[written[0]])
        needs = {line: tuple(sorted({written[0], *earlier})) for line, earlier in needs.items()}
    token = state.push("fence", "code", 0)
    token.info = info
    token.content = state.getLines(start + 1, number, max(indent, 0), True)
    state.line = min(number + 1, end)
    token.map = [start, state.line]
    token.meta = {"needs": needs}
    return True


# Windows paths.

_PATH = re.compile(r"(?:\b[A-Za-z]:|%\w+%|~|(?<![\w.])\.\.?)(?:\\[^\\\n`|]+(?<! ))*$")
_HIDDEN = re.compile(r"\\(?:\.\w|\$[A-Za-z]|\.\.\\|\*\.)")
_LONGEST_PATH = 260


def path_rule(state: StateInline, silent: bool) -> bool:
    """Keep a backslash in a Windows path that CommonMark would take for an escape."""
    at = state.pos
    if not _HIDDEN.match(state.src, at, state.posMax):
        return False
    if not _PATH.search(state.src, max(at - _LONGEST_PATH, 0), at):
        return False
    if not silent:
        state.pending += state.src[at : at + 2]
    state.pos += 2
    return True


# Tables.

_RULER = re.compile(r"\|?\s*:?-+:?\s*(\|\s*:?-+:?\s*)*\|?")
_MARKS = re.compile(r"(`+).+?\1|\\.|[$|]")
_PIPE = re.compile(r"(?<!\\)\|")


def table_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Parse a table, with as many columns as its head has."""
    if start + 2 > end or state.sCount[start + 1] < state.blkIndent:
        return False
    head = line_text(state, start)
    ruler = line_text(state, start + 1)
    if "|" not in ruler or "|" not in head or not _RULER.fullmatch(ruler):
        return False
    aligns = [_alignment(part.strip()) for part in ruler.strip("|").split("|")]
    if silent:
        return True
    # The head decides: a model often miscounts the dashes of a wide table.
    columns = len(_split_cells(head, len(aligns)))
    aligns = (aligns + ["left"] * columns)[:columns]
    state.push("table_open", "table", 1).map = [start, end]
    _push_row(state, start, aligns)
    number = start + 2
    enders = state.md.block.ruler.getRules("blockquote")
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
    if not dashes.endswith(":"):
        return "left"
    return "center" if dashes.startswith(":") else "right"


def _push_row(state: StateBlock, number: int, aligns: list[str]) -> None:
    cells = _split_cells(line_text(state, number), len(aligns))
    last = len(aligns) - 1
    # Pad a short row, and join the extra cells of a long row into the last column.
    padding = [""] * (last - len(cells))
    cells = [*cells[:last], *padding, "|".join(cells[last:])]
    state.push("tr_open", "tr", 1).map = [number, number + 1]
    for text, align in zip(cells, aligns, strict=True):
        cell = state.push("inline", "", 0)
        cell.content = text.strip()
        cell.info = align
        cell.children = []
    state.push("tr_close", "tr", -1)


def _split_cells(row: str, columns: int) -> list[str]:
    row = re.sub(r"^\||(?<!\\)\|$", "", row)
    cells = [""]
    at = 0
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


# Formulas.

_CLOSERS = {"$$": "$$", "\\[": "\\]"}
_MAX_LINES = 60
_INLINE = re.compile(
    r"""
      \$\$ (?P<display> [^$]{1,2000}? ) \$\$
    | \\\[ (?P<bracketed> (?=[^\]]{0,200}[\\^_=+]) .{1,2000}? ) \\\]
    | \\\( (?P<round> .{1,1000}? ) \\\)
    | \$ (?P<tight> (?!\s) (?:\\.|[^$\\\n`]){1,1000}? (?<!\s) ) \$ (?![0-9A-Za-z{(])
    | \$ [ ] (?P<spaced> (?=[^$\n]{0,200}[\\^_=]) [^$\n`]{1,1000}? ) [ ] \$
    """,
    re.VERBOSE | re.DOTALL,
)
_LATEX_MARKS = re.compile(r"[\\^_{]")
_PROSE = re.compile(r"[\w,.;)] +[^\W\d]{2,},? +[\w(]|[\u0400-\u1fff\u2e80-\uffff]")
_TWO_PRICES = re.compile(r"\$\d[^$]*(?<![A-Za-z\\])[A-Z]{1,3}\$\s?\d")  # $20, or R$ 110
_NO_SYMBOLS = re.compile(r"\W*|(?=.*\s)(?=.*[^\W\d]{2})[^=+<>]*")  # between two of $$ or $$$


def formula_at(text: str, start: int, end: int) -> re.Match[str] | None:
    """Match an inline formula at `start`. Return None for prices, ratings and other prose."""
    match = _INLINE.match(text, start, end)
    if match is None or match.lastgroup not in ("tight", "spaced", "display"):
        return match
    before = text[start - 1 : start]
    after = text[match.end() : match.end() + 1]
    if match.lastgroup == "display":
        is_rating = _NO_SYMBOLS.fullmatch(match["display"]) or "$" in (before, after)
        return None if is_rating and not _LATEX_MARKS.search(match.group()) else match
    is_joined = before == "$" or (before.isascii() and before.isalnum())
    is_prose = is_joined or _PROSE.search(match.group())
    if is_prose and not _LATEX_MARKS.search(match.group()):
        return None
    return None if _TWO_PRICES.match(text, start, end) else match


def math_rules(parser: MarkdownIt) -> None:
    """Add the rules for inline and block formulas to a parser."""
    parser.inline.ruler.before("escape", "math", _inline_math_rule)
    interrupts = ["paragraph", "blockquote", "list"]
    parser.block.ruler.before("fence", "math_block", _block_math_rule, {"alt": interrupts})


def _inline_math_rule(state: StateInline, silent: bool) -> bool:
    match = formula_at(state.src, state.pos, state.posMax)
    if match is None or match.lastgroup is None:
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.content = match[match.lastgroup].strip()
        token.block = match.lastgroup in ("display", "bracketed")
    state.pos = match.end()
    return True


def _block_math_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    line = partial(line_text, state)
    closer = _CLOSERS.get(line(start)[:2])
    if closer is None:
        return False
    lines = [line(start)[2:]]
    while closer not in lines[-1] and start + len(lines) < end:
        if len(lines) > _MAX_LINES or state.isEmpty(start + len(lines)):
            return False
        lines.append(line(start + len(lines)))
    latex, closed, after = "\n".join(lines).partition(closer)
    if after.strip(".,;") or (closed and not latex.strip()):
        return False
    if not silent:
        # Until it is closed it is shown as it is, and none of its lines is taken for Markdown.
        token = state.push("math_block" if closed else "open_math", "math", 0)
        token.content = (latex + after).strip() if closed else line(start)[:2] + latex
        token.map = [start, start + len(lines)]
        state.line = start + len(lines)
    return True
