r"""Finds LaTeX between $…$, $$…$$, \(…\) and \[…\], and leaves prices and shell variables alone."""

import re
from functools import partial

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from fitroom.chat.markdown.fence_rule import line_text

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
    match = _INLINE.match(text, start, end)
    if match is None or match.lastgroup not in ("tight", "spaced", "display"):
        return match
    before, after = text[start - 1 : start], text[match.end() : match.end() + 1]
    if match.lastgroup == "display":
        is_rating = _NO_SYMBOLS.fullmatch(match["display"]) or "$" in (before, after)
        return None if is_rating and not _LATEX_MARKS.search(match.group()) else match
    is_joined = before == "$" or (before.isascii() and before.isalnum())
    is_prose = is_joined or _PROSE.search(match.group())
    if is_prose and not _LATEX_MARKS.search(match.group()):
        return None
    return None if _TWO_PRICES.match(text, start, end) else match


def math_rules(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "math", _inline)
    interrupts = ["paragraph", "blockquote", "list"]
    parser.block.ruler.before("fence", "math_block", _block, {"alt": interrupts})


def _inline(state: StateInline, silent: bool) -> bool:
    match = formula_at(state.src, state.pos, state.posMax)
    if match is None or match.lastgroup is None:
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.content = match[match.lastgroup].strip()
        token.block = match.lastgroup in ("display", "bracketed")
    state.pos = match.end()
    return True


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    line = partial(line_text, state)
    if (closer := _CLOSERS.get(line(start)[:2])) is None:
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
