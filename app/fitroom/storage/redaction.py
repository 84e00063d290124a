"""Takes keys and tokens out of what is about to be stored or logged."""

import re
from typing import Any

_FLAG = r"(?:--api[-_]key|--hf[-_]token|-hft)"
_IN_TEXT = re.compile(
    rf"""((?<![\w-]){_FLAG}(?:=|["',\s]+)|\bBearer\s+|://[^/\s:@]+:(?=[^/\s]*@))[^\s"'@]+"""
    r"|\bhf_[A-Za-z0-9]{30,}|\bhf_oauth_[\w.-]+"
)


def masked(text: str) -> str:
    return _IN_TEXT.sub(lambda found: f"{found[1] or ''}***", text)


def without_secret_flags(value: Any) -> Any:
    """Drop each such flag and its value from any list of words in a JSON value.

    The placeholder {key} in an engine's command is no secret, so it stays.
    """
    if isinstance(value, dict):
        return {key: without_secret_flags(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    kept = []
    remaining = iter(value)
    for item in remaining:
        flag = re.fullmatch(rf"{_FLAG}(=.*)?", item) if isinstance(item, str) else None
        if flag is None:
            kept.append(without_secret_flags(item))
        elif flag[1] == "={key}":
            kept.append(item)
        elif not flag[1] and next(remaining, None) == "{key}":
            kept += [item, "{key}"]
    return kept
