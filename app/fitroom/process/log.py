"""The last lines that an engine wrote: bounded, printable, and without secrets."""

import itertools
import re
import threading
from collections import deque

MAX_LINES = 5_000
MAX_LINE_CHARACTERS = 1_000
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_END_OF_KEY = re.compile(r"(api_keys: \*+)\S+")  # llama.cpp shows the last four characters


class EngineLog:
    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=MAX_LINES)
        self._secrets: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self.count = 0  # all the lines ever written, including those that were dropped

    def hide(self, secret: str) -> None:
        """Replace this secret with "[key]" in every line that is written from now on."""
        if secret:
            self._secrets |= {secret}

    def write(self, text: str) -> list[str]:
        """Add whole lines, and return them as they were stored."""
        text = _END_OF_KEY.sub(r"\1", _UNPRINTABLE.sub("", text))
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        lines = [line[:MAX_LINE_CHARACTERS] for line in text.split("\n") if line]
        with self._lock:
            self._lines.extend(lines)
            self.count += len(lines)
        return lines

    def since(self, count: int = 0) -> tuple[list[str], int]:
        """Return the kept lines after the first `count`, and the count to pass next time."""
        with self._lock:
            newest_first = list(itertools.islice(reversed(self._lines), self.count - count))
            return newest_first[::-1], self.count

    @property
    def text(self) -> str:
        return "\n".join(self.since()[0])
