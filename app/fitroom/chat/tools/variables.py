"""Fills in the variables of a tool server's JSON, in the forms that other MCP clients accept."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

_VARIABLE = re.compile(
    r"(?P<escape>\$)?\$\{(?P<braced>(?:[^{}]|\{[^{}]*\})+)\}"
    r"|%(?P<windows>[A-Z_][A-Z0-9_]{2,})%"
    r"|(?:^|(?<=^Bearer ))\$(?P<bare>[A-Z_][A-Z0-9_]+)$"
)


class Variables:
    """Fills in texts, and records the values that it used and the names that have none."""

    def __init__(self, entered: Mapping[str, str]) -> None:
        built_in = {"userHome": str(Path.home()), "pathSeparator": os.sep, "/": os.sep}
        self.known = {**built_in, **entered}  # these come before the environment
        self.used: dict[str, str] = {}
        self.missing: list[str] = []

    def fill(self, text: str, kept: Mapping[str, str] | None = None) -> str:
        """Return the text with its variables filled in, except for those named in `kept`."""
        return _VARIABLE.sub(lambda found: self._value(found, kept or {}), text)

    def _value(self, found: re.Match[str], kept: Mapping[str, str]) -> str:
        if found["escape"]:
            return found[0][1:]
        written = found["braced"] or found["windows"] or found["bare"]
        name, has_default, default = written.partition(":-")
        name = name.strip().removeprefix("env:")
        if name in kept:
            return f"${{{name}}}"
        value = self.known.get(name, os.environ.get(name))
        if has_default and not value:
            return self.fill(default)
        if value is not None:
            self.used[name] = value
            return value
        # Percent signs also occur in addresses and date formats, so %NAME% is never asked for.
        if not found["windows"] and name not in self.missing:
            self.missing.append(name)
        return found[0]
