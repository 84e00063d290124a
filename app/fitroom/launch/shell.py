"""Writes commands for a shell, and splits pasted commands into words."""

import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence

from fitroom.core.errors import FitroomError
from fitroom.engines.flags import is_flag

SHELLS = ("sh", "powershell")
OWN_SHELL = "powershell" if sys.platform == "win32" else "sh"
MAX_COMMAND_CHARACTERS = 20_000
# This marks both ends of a variable inside a word. No command can hold this character.
MARK = "\0"
_VARIABLE = r"""
    \$\((?:[^()\n]|\([^()\n]*\))*\) | \$\{[^{}\n]*\} | \$(?i:env:)?\w+ | \$[@*]
    | %[A-Za-z_]\w*% | %\* | %~\w+
"""
_COMMENT_LINES = r"(?:[ \t]*(?:\#|::|(?i:rem)\b).*\n)*"
_PIECE = re.compile(
    rf"""(?P<joined>(?<=[,|])\\\n(?=\S))
    | (?P<space>[^\S\n]+ | [\\`^](?:[ \t]+\#.*|[ \t]*)\n{_COMMENT_LINES} | (?<!\S)[\\`^](?=\s)
        | `\#[^`\n]*` | <\#[^\0]*?\#> | (?<!\S)\#.* | (?<![^\n])[ \t]*(?:::|@?(?i:rem)\b).*)
    | (?P<variable>{_VARIABLE} | `\w[^`\n]*`(?=\s) | <\w[^<>\n]*> | (?<!\S)@\w+(?=\s))
    | (?P<end>\n | && | \|\|? | &(?=\s) | (?:(?<!\S)[\d*]|&)?>+(?:&\d?)? | <
        | ;(?=\s|\$|export\b|\S*llama-))
    | (?:(?<==)|(?<==\ ))@?\((?P<array>\s*["']?-[^\0]*?)\)(?=[ \t]*[\n;])
    | (?P<json>(?<![^\s=])\{{"[^\n]*?\}}(?=\s))
    | (?<![^\W_])'(?P<single>(?:''|[^'])*)'
    | "(?P<double>\{{(?:""|[\\`]"|[^"])*|(?:""|[\\`]"(?!\s)|[^"])*)"
    | \\(?P<escaped>[ "'])
    | (?P<bare>\([^\s()'"$]*\) | .)""",
    re.VERBOSE,
)
_UNQUOTING: dict[str, Callable[[str], str]] = {
    "single": lambda text: text.replace("''", "'"),
    "double": lambda text: mark_variables(re.sub(r'[\\`"]"', '"', text).replace("\\\n", "")),
    "variable": lambda text: f"{MARK}{text}{MARK}",
    "array": lambda text: re.sub(r"""(?<=["'\d]),(?=[\s"'])""", " ", text),
    "joined": lambda text: "",
}


def _for_powershell(word: str) -> str:
    # PowerShell splits a bare word that starts with a dash at a dot, and reads a comma as a list.
    if re.fullmatch(r"--?[A-Za-z][\w-]*|[A-Za-z][\w.-]*|0|-?[1-9]\d*", word, re.ASCII):
        return word
    return "'" + re.sub("(['‘’‚‛])", r"\1\1", word) + "'"  # curly quotes count as quotes too


def quote_word(word: str, shell: str) -> str:
    """Quote one word, where it needs that, for `sh` or `powershell`."""
    return _for_powershell(word) if shell == "powershell" else shlex.quote(word)


def write_command(argv: Sequence[str], shell: str) -> str:
    """Format a command with one flag a line, for `sh` (also bash and zsh) or `powershell`."""
    lead, joint = {"sh": ("", " \\\n  "), "powershell": ("& ", " `\n  ")}[shell]
    lines: list[list[str]] = [[]]
    for word in argv:
        if re.match(r"--?[A-Za-z]", word):
            lines.append([])
        lines[-1].append(quote_word(word, shell))
    return lead + joint.join(" ".join(line) for line in lines if line)


def join_flags(words: Sequence[str]) -> str:
    """Join words into a line that `split_flags` reads back. Windows paths stay unquoted."""
    return " ".join(w if re.fullmatch(r"[\w@%+=:,./\\-]*\w", w) else shlex.quote(w) for w in words)


def split_flags(text: str) -> tuple[str, ...]:
    """Split a line of flags into words. Unlike a shell, this expands nothing."""
    check_size(text)
    words = tuple(word.replace(MARK, "") for command in split_commands(text) for word in command)
    if words and not words[0].startswith("-"):
        raise FitroomError("bad_flags", f"Flags start with a dash, and “{words[0]}” does not.")
    return words


def check_size(text: str) -> None:
    """Refuse a command that is too long, or that holds a NUL character."""
    if len(text) > MAX_COMMAND_CHARACTERS or MARK in text:
        message = f"A command is text of at most {MAX_COMMAND_CHARACTERS:,} characters."
        raise FitroomError("bad_flags", message)


def mark_variables(text: str) -> str:
    """Put MARK on both sides of each variable in the text."""
    return re.sub(_VARIABLE, lambda found: f"{MARK}{found[0]}{MARK}", text, flags=re.VERBOSE)


def split_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each bash, PowerShell or cmd command, with their variables marked.

    A backslash in a Windows path is kept, and so is an apostrophe in a sentence.
    """
    text = text + "\n"
    at = 0
    words: list[str] = []
    word: str | None = None
    while piece := _PIECE.match(text, at):
        kind = piece.lastgroup or ""
        content = piece[kind]
        end = piece.end()
        if text[at] in "'\"":
            before = word or (words[-1] if words else "")
            is_value = before.endswith("=") or (word is None and is_flag(before))
            if is_value and kind == "bare":
                name = before.partition("=")[0]
                raise FitroomError("bad_flags", f"A quote is never closed, after {name[:40]}.")
            if not is_value and "\n" in content:
                kind = "bare"
                content = text[at]
                end = at + 1
        at = end
        if kind not in ("space", "end"):
            word = (word or "") + _UNQUOTING.get(kind, str)(content)
            continue
        if word is not None:
            words.append(word)
        word = None
        if kind == "end" and words:
            yield words
            words = []
    if words:
        yield words
