"""A file's name need not be valid Unicode, while JSON, SQLite and an engine's API insist on it."""

import os
import re
from pathlib import Path
from urllib.parse import quote_from_bytes, unquote_to_bytes

_INVALID = re.compile(r"[\ud800-\udfff]")
_ESCAPED = re.compile(r"[\ud800-\udfff%]+")


def typable_name(path: str | Path) -> str:
    """A name that is not Unicode has its stray bytes spelt as in an address: caf%E9.gguf."""
    text = str(path)
    if not _INVALID.search(text):
        return text
    return _ESCAPED.sub(lambda stray: quote_from_bytes(os.fsencode(stray[0])), text)


def original_name(text: str) -> str:
    """Undo `typable_name`. Any other text is returned as it is."""
    try:
        original = os.fsdecode(unquote_to_bytes(text))
    except UnicodeError:
        return text
    return original if _INVALID.search(original) else text
