"""Separates thinking from the answer where a server leaves the tags in the text."""

from enum import Enum, auto

_OPEN = "<think>"
_CLOSE = "</think>"


class _Place(Enum):
    START = auto()  # nothing but white space so far
    UNSURE = auto()  # an answer, unless a closing tag shows that the template opened the thinking
    THINKING = auto()
    AFTER = auto()  # past the closing tag, before the first word
    ANSWER = auto()


class TagSplitter:
    """Splits streamed text at its <think> tags.

    A tag can be split across chunks, so text that may be the start of one is held back.
    """

    def __init__(self) -> None:
        self._place = _Place.START
        self._held = ""
        self._backticks = 0

    def leave_tags_alone(self) -> None:
        """Treat any tag as part of the answer, because the server separates thinking itself."""
        if self._place in (_Place.START, _Place.UNSURE):
            self._place = _Place.ANSWER

    def feed(self, chunk: str) -> tuple[str, str, bool]:
        """Return the answer, the thinking, and whether the earlier answer was thinking too."""
        text = self._held + chunk
        self._held = ""
        if self._place is _Place.START:
            text = self._start(text)
        if self._place is _Place.ANSWER or not text:
            return text, "", False
        if self._place is _Place.AFTER:
            return self._after(text), "", False
        unsure = self._place is _Place.UNSURE
        before, tag, rest = text.partition(_CLOSE)
        if not tag:
            text = self._hold_tail(text)
            self._backticks += text.count("`")
            return (text, "", False) if unsure else ("", text, False)
        if unsure and (self._backticks + before.count("`")) % 2:  # quoted as code
            self._place = _Place.ANSWER
            return text, "", False
        self._place = _Place.AFTER
        return self._after(rest), before, unsure

    def finish(self) -> tuple[str, str]:
        """Return the answer and the thinking that were still held back."""
        held = self._held
        self._held = ""
        return ("", held) if self._place is _Place.THINKING else (held, "")

    def _start(self, text: str) -> str:
        words = text.lstrip()
        if words.startswith(_OPEN):
            self._place = _Place.THINKING
            return words.removeprefix(_OPEN)
        if _OPEN.startswith(words):
            self._held = text
            return ""
        self._place = _Place.UNSURE
        return text

    def _after(self, text: str) -> str:
        text = text.lstrip()
        if text:
            self._place = _Place.ANSWER
        return text

    def _hold_tail(self, text: str) -> str:
        start = text.rfind("<", 1 - len(_CLOSE))
        if start < 0 or not _CLOSE.startswith(text[start:]):
            return text
        self._held = text[start:]
        return text[:start]
