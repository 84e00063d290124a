r"""Finds LaTeX between $…$, $$…$$, \(…\) and \[…\], and leaves prices and shell variables alone."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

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


def math_rules(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "math", _inline)
    interrupts = ["paragraph", "blockquote", "list"]
    parser.block.ruler.before("fence", "math_block", _block, {"alt": interrupts})


def _inline(state: StateInline, silent: bool) -> bool:
    match = _INLINE.match(state.src, state.pos, state.posMax)
    if match is None or match.lastgroup is None:
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.content = match[match.lastgroup].strip()
        token.block = match.lastgroup in ("display", "bracketed")
    state.pos = match.end()
    return True


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    def line(number: int) -> str:
        return state.src[
            state.bMarks[number] + state.tShift[number] : state.eMarks[number]
        ].rstrip()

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
