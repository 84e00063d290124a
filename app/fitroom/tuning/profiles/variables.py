"""The variables that a pasted text sets and uses.

Nothing is run, and the real environment is never read.
"""

import re
from collections.abc import Iterator

from fitroom.core.errors import FitroomError
from fitroom.engines.flags import is_flag
from fitroom.launch.shell import MARK, MAX_COMMAND_CHARACTERS, split_commands

SECRET = re.compile(r"key|token(?!s|iz)|secret|passw|bearer", re.IGNORECASE)
MARKED = re.compile(f"{MARK}([^{MARK}]*){MARK}")
_REFERENCE = re.compile(r"(?:\$\{?(?i:env[:.])?|[%@])([\w-]+)(?:\[[@*]\]|:[-=](.*?))?[}%]?")
_ASSIGNMENT = re.compile(r"(?:--env=|Environment=)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SETTERS = ("export", "set", "setx", "env", "local", "declare", "readonly")
_MAX_NESTING = 8
_MAX_EXPANDED_CHARACTERS = 10 * MAX_COMMAND_CHARACTERS


class Variables:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}  # by name in capitals, since Windows ignores the case
        self.used: set[str] = set()
        self._expanded_characters = 0

    def assign(self, name: str, value: str) -> None:
        # A secret is never kept, so that it cannot turn up as the value of another flag.
        unknown = f"{MARK}${name}{MARK}"
        self.values[name.upper()] = unknown if SECRET.search(name) else self._filled(value)

    def take_assignments(self, words: list[str]) -> list[str]:
        """Record the assignments among `words`, and return the other words.

        Pass only the words that come before a program's own flags.
        """
        line = " ".join(words)
        powershell = re.fullmatch(rf"{MARK}\$(?i:env:)?(\w+){MARK} ?= ?(.*)", line, re.DOTALL)
        if powershell:
            self.assign(*powershell.groups())
            return []
        if words and words[0].lower() in ("set", "setx"):  # its value is the rest of the line
            found = re.fullmatch(r"\w+ (?:[-/]\w+ )?(\w+)[= ] ?(.*)", line, re.DOTALL)
            if found:
                self.assign(*found.groups())
            return []
        left: list[str] = []
        for word in words:
            found = _ASSIGNMENT.fullmatch(word)
            if found:
                self.assign(*found.groups())
                if left and left[-1].lower() in (*_SETTERS, "-e", "--env", "-"):
                    left.pop()
            else:
                left.append(word)
        return left

    def expand(self, words: list[str], depth: int = 0) -> Iterator[str]:
        """Yield the words with their variables replaced.

        An unknown variable keeps its marks, and a variable that holds flags becomes several words.
        """
        for word in words:
            filled = self._filled(word)
            is_whole = MARKED.fullmatch(word) and filled != word and depth < _MAX_NESTING
            if is_whole and any(is_flag(part.strip("\"'")) for part in filled.split()):
                for command in split_commands(filled.replace(MARK, "")):
                    yield from self.expand(command, depth + 1)
            elif filled or not is_whole:
                yield filled

    def _filled(self, word: str) -> str:
        return MARKED.sub(self._value, word)

    def _value(self, marked: re.Match[str]) -> str:
        reference = _REFERENCE.fullmatch(marked[1])
        if not reference:
            return marked[0]
        name = reference[1].upper()
        default = reference[2]
        self.used.add(name)
        if name in self.values:
            value = self.values[name]
        elif default is None or (default and SECRET.search(name)):
            return marked[0]
        else:
            value = default.strip("\"'")
        self._expanded_characters += len(value)
        if self._expanded_characters > _MAX_EXPANDED_CHARACTERS:
            message = f"Its variables come to more than {_MAX_EXPANDED_CHARACTERS:,} characters."
            raise FitroomError("bad_flags", message)
        return value
