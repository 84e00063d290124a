"""Commands as text: written for a shell, and read back however a blog printed them."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence

from fitroom.backends.flags import group_flags
from fitroom.domain.errors import FitroomError

SHELLS = ("sh", "powershell")
OWN_SHELL = "powershell" if sys.platform == "win32" else "sh"
MAX_COMMAND_CHARACTERS = 20_000
_TYPOGRAPHY = str.maketrans("“”„‘’\u00a0\u2011\u2212", '"""\'\' --', "\u200b\ufeff")
_CONTINUATION = re.compile(r"[ \t]*(?<![\w`])[\\`^](?:[ \t]+#.*|[ \t]*)\n|\\\n")
_PIECE = re.compile(
    r"""(?P<space>[^\S\n]+) | (?P<end>\n|&&|\|\|?|;(?=\s|$)|\d?>+&?|&(?=\s*$))
    | '(?P<single>[^']*)' | "(?P<double>(?:[\\`]"(?!\s|$)|[^"])*)"
    | \\(?P<escaped>[ "']) | (?P<bare>[^'"])""",
    re.VERBOSE,
)


def _for_powershell(word: str) -> str:
    # It splits a bare word that starts with a dash at a dot, and reads a comma as a list.
    if re.fullmatch(r"--?[A-Za-z][\w-]*|[A-Za-z][\w.-]*|0|-?[1-9]\d*", word, re.ASCII):
        return word
    return "'" + re.sub("(['‘’‚‛])", r"\1\1", word) + "'"  # it takes curly quotes for quotes


def write_command(argv: Sequence[str], shell: str) -> str:
    """The command with one flag a line, for `sh` (also bash and zsh) or `powershell`."""
    quote, lead, joint = {
        "sh": (shlex.quote, "", " \\\n  "),
        "powershell": (_for_powershell, "& ", " `\n  "),
    }[shell]
    lines: list[list[str]] = [[]]
    for word in argv:
        if re.match(r"--?[A-Za-z]", word):
            lines.append([])
        lines[-1].append(quote(word))
    return lead + joint.join(" ".join(line) for line in lines if line)


def join_flags(words: Sequence[str]) -> str:
    """One line that `split_flags` reads back, with Windows paths left as they are."""
    return " ".join(w if re.fullmatch(r"[\w@%+=:,./\\-]*\w", w) else shlex.quote(w) for w in words)


def split_flags(text: str) -> tuple[str, ...]:
    words = tuple(word for command in _commands(text) for word in command)
    if words and not group_flags(words)[0].name.startswith("-"):
        raise FitroomError("bad_flags", f"Flags start with a dash, and “{words[0]}” does not.")
    return words


def split_commands(text: str) -> list[list[str]]:
    """The commands in text copied from a page, for bash, PowerShell or cmd, each as its words."""
    text = text.replace("\r\n", "\n").translate(_TYPOGRAPHY)
    text = re.sub(r"(?m)^\s*(```|~~~).*$", "", text).strip()
    text = re.sub(r"(?<!\S)[–—](?=[A-Za-z])", "--", text)  # what blogs make of two hyphens
    text = text[1:-1] if re.fullmatch(r"`[^`]*`", text) else text.rstrip("\\`^")
    commands: list[list[str]] = []
    for words in _commands(text):
        if commands and words[0].startswith("-"):
            commands[-1] += words  # a line of flags whose continuation mark was lost
        else:
            commands.append(words)
    return commands


def _commands(text: str) -> Iterator[list[str]]:
    """Unlike a shell, it expands nothing, and a backslash in a Windows path stays one."""
    if len(text) > MAX_COMMAND_CHARACTERS or "\0" in text:
        message = f"A command is text of at most {MAX_COMMAND_CHARACTERS:,} characters."
        raise FitroomError("bad_flags", message)
    text, at = _CONTINUATION.sub(" ", text) + "\n", 0
    words: list[str] = []
    word: str | None = None
    while at < len(text):
        if word is None and text[at] == "#":
            at = text.index("\n", at)
        if not (piece := _PIECE.match(text, at)):
            raise FitroomError(
                "bad_flags", f"A quote is never closed: {text[at : at + 40].strip()}"
            )
        at, kind = piece.end(), piece.lastgroup or ""
        if kind not in ("space", "end"):
            said = re.sub(r'[\\`]"', '"', piece[kind]) if kind == "double" else piece[kind]
            word = (word or "") + said
            continue
        if word is not None:
            words.append(word)
        word = None
        if kind == "end" and words:
            yield words
            words = []
