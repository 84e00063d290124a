"""Paths inside the data folder are stored relative to it, so that it can be moved or copied."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MARK = "$FITROOM_HOME"


def to_stored(value: Any, home: Path) -> Any:
    """`value` is text, or anything that JSON can hold."""
    inside = os.path.normcase(home) + os.sep

    def mark(text: str) -> str:
        if os.path.normcase(text[: len(inside)]) != inside:
            return text
        return f"{_MARK}/{text[len(inside) :].replace(os.sep, '/')}"

    return _each_text(value, mark)


def from_stored(value: Any, home: Path) -> Any:
    def expand(text: str) -> str:
        if not text.startswith(f"{_MARK}/"):
            return text
        return f"{home}{text.removeprefix(_MARK).replace('/', os.sep)}"

    return _each_text(value, expand)


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
