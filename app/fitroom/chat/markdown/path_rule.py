r"""Windows paths, whose backslashes CommonMark would take for escapes, as in C:\Users\me\.ssh."""

import re

from markdown_it.rules_inline import StateInline

_PATH = re.compile(r"(?:\b[A-Za-z]:|%\w+%|~|(?<![\w.])\.\.?)(?:\\[^\\\n`|]+(?<! ))*$")
_HIDDEN = re.compile(r"\\(?:\.\w|\$[A-Za-z]|\.\.\\|\*\.)")
_LONGEST_PATH = 260


def path_rule(state: StateInline, silent: bool) -> bool:
    at = state.pos
    if not _HIDDEN.match(state.src, at, state.posMax):
        return False
    if not _PATH.search(state.src, max(at - _LONGEST_PATH, 0), at):
        return False
    if not silent:
        state.pending += state.src[at : at + 2]
    state.pos += 2
    return True
