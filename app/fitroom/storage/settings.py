"""settings.json: one section for each feature, which describes it with a frozen dataclass.

Sections and keys that this version does not know are kept as they are.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec

from fitroom.domain.errors import FitroomError
from fitroom.storage.files import read_text, write_atomically
from fitroom.storage.locks import locked


class Section(Protocol):
    SECTION: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]


S = TypeVar("S", bound=Section)


class SettingsFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, section: type[S]) -> S:
        return self._convert(self._load(), section)

    def update(self, section: type[S], **changes: Any) -> S:
        with locked(self._path.with_suffix(".lock")):
            stored = self._load()
            value = replace(self._convert(stored, section), **changes)
            written = msgspec.to_builtins(value)
            stored.setdefault(section.SECTION, {}).update({key: written[key] for key in changes})
            write_atomically(self._path, msgspec.json.format(msgspec.json.encode(stored)))
        return value

    def _load(self) -> dict[str, dict[str, Any]]:
        if not self._path.exists():
            return {}
        try:
            text = read_text(self._path).strip() or "{}"
            return msgspec.json.decode(text, type=dict[str, dict[str, Any]])
        except (msgspec.DecodeError, RecursionError) as error:
            raise self._unreadable(str(error)) from error

    def _convert(self, stored: dict[str, dict[str, Any]], section: type[S]) -> S:
        try:
            return msgspec.convert(stored.get(section.SECTION, {}), section, strict=False)
        except msgspec.ValidationError as error:
            raise self._unreadable(str(error).replace("`$", f"`{section.SECTION}")) from error

    def _unreadable(self, cause: str) -> FitroomError:
        return FitroomError(
            "bad_settings",
            f"The settings in {self._path} cannot be read: {cause}. "
            "Correct the file, or delete it to start from the defaults.",
        )
