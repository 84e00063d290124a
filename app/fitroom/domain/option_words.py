"""Launch options as a sentence names them: by their titles, and not by their keys."""

from pathlib import PurePath
from typing import Any

from fitroom.domain.options import OPTIONS, GivenOptions
from fitroom.domain.speculation import METHODS

_LOAD_MODES = {"mmap": "mapped from the file", "none": "copied into RAM"}


def value_words(key: str, value: Any) -> str:
    if key == "speculation":
        return " and ".join(METHODS[name].title for name in value) or "off"
    if key == "load_mode" and value in _LOAD_MODES:
        return f"“{_LOAD_MODES[value]}”"
    if key in ("draft_model", "projector") and value:
        return PurePath(value).name
    return OPTIONS[key].show(value)


def settings_words(values: GivenOptions) -> str:
    known = (key for key in values if key in OPTIONS)
    return ", ".join(_setting_words(key, values[key]) for key in known) or "all automatic"


def _setting_words(key: str, value: Any) -> str:
    words = value_words(key, value)
    return words if key == "speculation" and value else f"{OPTIONS[key].noun} {words}"
