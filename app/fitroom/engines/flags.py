"""Command-line flags, as every engine spells them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

FLAG_NAME = r"--[A-Za-z][\w.-]*|-[A-Za-z][\w-]*"
# Flags that would move a server from its address, or put a secret where others can read it.
SERVER_FLAGS = {
    "--host": "set the address with --host before the --, or on the Server page",
    "--port": "set the port with --port before the --, or in Settings",
    "--api-key": "other users could read it there; set the key in Settings",
    "--api-key-file": "set the key in Settings",
    "--api-prefix": "clients expect the routes at the root",
    "--ssl-key-file": "put a reverse proxy in front for TLS",
    "--ssl-cert-file": "put a reverse proxy in front for TLS",
    "--hf-token": "other users could read it there; set the token in Settings",
    "-hft": "other users could read it there; set the token in Settings",
}


@dataclass(frozen=True)
class Flag:
    name: str
    values: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """The name for comparing. The engine reads an underscore in a long flag as a hyphen."""
        return self.name.replace("_", "-") if self.name.startswith("--") else self.name

    @property
    def value(self) -> str | None:
        return self.values[0] if len(self.values) == 1 else None

    @property
    def words(self) -> tuple[str, ...]:
        return (self.name, *self.values)


def is_flag(word: str) -> bool:
    return bool(re.fullmatch(FLAG_NAME, word.partition("=")[0]))


def group_flags(words: Iterable[str]) -> list[Flag]:
    """Join each flag with the values after it. A negative number is a value."""
    flags: list[Flag] = []
    for word in words:
        joined = re.fullmatch(f"({FLAG_NAME})=(.*)", word, re.DOTALL)
        if joined:
            flags.append(Flag(joined[1], (joined[2],)))
        elif not flags or re.fullmatch(FLAG_NAME, word):
            flags.append(Flag(word))
        else:
            flags[-1] = Flag(flags[-1].name, (*flags[-1].values, word))
    return flags


def words_of(flags: Iterable[Flag]) -> tuple[str, ...]:
    """Flatten flags into the words of a command line."""
    return tuple(word for flag in flags for word in flag.words)


def without_server_flags(words: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the words that may be stored or passed on, and a notice for each flag removed."""
    kept = []
    notices = []
    remaining = iter(words)
    dropping = False  # a removed flag's further values go too, since vLLM takes several keys
    for word in remaining:
        flag, joined, _ = word.partition("=")
        flag = flag.replace("_", "-")
        if flag not in SERVER_FLAGS:
            if is_flag(word):
                dropping = False
            if not dropping:
                kept.append(word)
            continue
        dropping = True
        notices.append(f"The flag {flag} was left out: {SERVER_FLAGS[flag]}.")
        if not joined:
            next(remaining, None)  # even if it starts with a dash, as a key may
    return tuple(kept), tuple(notices)
