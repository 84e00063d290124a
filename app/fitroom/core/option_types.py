"""The types of value that launch options take: how each is read, checked and written."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fitroom.core import units

_SWITCH_WORDS = {
    **dict.fromkeys(("true", "on", "yes", "enabled"), True),
    **dict.fromkeys(("false", "off", "no", "disabled"), False),
}
_MAX_SHARES = 64
_MAX_SHARE = 1e9


class ValueType(ABC):
    flag_takes_value = True

    @property
    @abstractmethod
    def allowed(self) -> str:
        """The accepted values, in words for an error message."""

    @abstractmethod
    def parse(self, given: object) -> Any:
        """Read typed text or a file's value. Raises ValueError or KeyError."""

    def show(self, value: Any) -> str:
        """Format the value as a user would type it."""
        return self.for_engine(value)

    def for_engine(self, value: Any) -> str:
        """Format the value as the argument of an engine's flag."""
        return str(value)


def _word(given: object) -> str:
    return str(given).strip().lower()


@dataclass(frozen=True)
class Count(ValueType):
    lowest: int
    highest: int
    names: Mapping[str, int] = field(default_factory=dict)  # such as off for 0
    engine_words: Mapping[str, int | None] = field(default_factory=dict)  # such as -1 for auto
    saturates: bool = False  # more than the highest means the highest
    in_k: bool = False  # shown as 32K

    @property
    def allowed(self) -> str:
        limits = f"from {self.lowest}"
        if not self.saturates:
            limits += f" to {self.highest}"
        return ", ".join(("auto", *self.names, f"or a whole number {limits}"))

    def parse(self, given: object) -> int | None:
        word = _word(given)
        if _SWITCH_WORDS.get(word) is False:
            word = "off"
        known = {**self.names, **self.engine_words}
        if word in known:
            return known[word]
        match = re.fullmatch(r"(\d{1,18}|\d{1,3}(?:[,_ ]\d{3}){1,2})(?:\.0)?\s*(k?)", word)
        if not match:
            raise ValueError
        number = int(re.sub(r"\D", "", match[1]))
        if match[2]:
            number *= 1024
        if number < self.lowest or (number > self.highest and not self.saturates):
            raise ValueError
        return min(number, self.highest)

    def show(self, value: int) -> str:
        figure = units.tokens(value).replace(",", "") if self.in_k else str(value)
        return next((name for name, number in self.names.items() if number == value), figure)


class Fraction(ValueType):
    allowed = "auto, or a number from 0 to 1"

    def parse(self, given: object) -> float:
        number = float(_word(given).replace(",", "."))
        if not 0 <= number <= 1:
            raise ValueError
        return number

    def for_engine(self, value: float) -> str:
        return f"{value:g}"


@dataclass(frozen=True)
class OneOf(ValueType):
    choices: tuple[str, ...]
    convert: Callable[[str], str] = str

    @property
    def allowed(self) -> str:
        return ", ".join(("auto", *self.choices))

    def parse(self, given: object) -> str:
        return self.convert(self.choices[self.choices.index(_word(given))])


class Switch(ValueType):
    """Its flags take no value: it has one flag for on, and may have one for off."""

    allowed = "true or false"
    flag_takes_value = False

    def parse(self, given: object) -> bool:
        return {**_SWITCH_WORDS, "1": True, "0": False}[_word(given)]

    def for_engine(self, value: bool) -> str:
        return "on" if value else "off"


class OnOff(Switch):
    """A switch whose flag takes on or off."""

    flag_takes_value = True


class Shares(ValueType):
    allowed = f"a number from 0 to {_MAX_SHARE:,.0f} for each GPU, such as [3, 1]"

    def parse(self, given: object) -> tuple[float, ...]:
        parts = given if isinstance(given, list) else re.split(r"[,/]", _word(given).strip("[]"))
        shares = tuple(float(_word(part)) for part in parts)
        in_range = all(0 <= share <= _MAX_SHARE for share in shares)
        if not (in_range and any(shares) and len(shares) <= _MAX_SHARES):
            raise ValueError
        return shares

    def for_engine(self, value: tuple[float, ...]) -> str:
        return ",".join(f"{share:g}" for share in value)


class Text(ValueType):
    allowed = "text in quotes"

    def parse(self, given: object) -> str:
        if not isinstance(given, str) or "\0" in given:
            raise ValueError
        return given


class FilePath(Text):
    """Stored as a full path, since a profile is used from any folder."""


@dataclass(frozen=True)
class Words(ValueType):
    example: str = '["one", "two"]'
    pattern: str = r"[^\0]*"  # each word must match this

    @property
    def allowed(self) -> str:
        return f"a list such as {self.example}"

    def parse(self, given: object) -> tuple[str, ...]:
        words = given if isinstance(given, list) else Text().parse(given).replace(",", " ").split()
        texts = tuple(str(w) if type(w) in (int, float) else Text().parse(w) for w in words)
        if not all(re.fullmatch(self.pattern, text) for text in texts):
            raise ValueError
        return texts

    def for_engine(self, value: tuple[str, ...]) -> str:
        return ",".join(value)


class Flags(Words):
    """The words of a command line. Text that holds them is split by launch/shell.py."""

    def show(self, value: tuple[str, ...]) -> str:
        return " ".join(value)
