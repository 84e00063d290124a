"""Keys and tokens: in the system's keyring, or else in a file that only the owner can read.

The file has null for a secret that is in the keyring, so that a locked keyring is never taken for
an empty one. Windows limits the length of an entry, so a long secret is split over several, and
the entry under its own name says which.
"""

import json
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fitroom.core.errors import FitroomError, Fix
from fitroom.storage.files import read_json, write_atomically
from fitroom.storage.locks import locked
from fitroom.storage.settings import spellings

_SERVICE = "fitroom"
_STAND_IN = "{} (unless the keyring has one)"
_MAX_ENTRY_BYTES = 2560  # in UTF-16
_PART_CHARS = _MAX_ENTRY_BYTES // 4  # a character takes up to four bytes
_SPLIT = re.compile(r"fitroom: split into (\d+) parts, called (\w+)")
_log = logging.getLogger(__name__)
_Stored = dict[str, str | None]


class _KeyringError(Exception):
    """`is_absent` tells a computer that has none from a keyring that is locked."""

    def __init__(self, is_absent: bool) -> None:
        self.is_absent = is_absent


class Secrets:
    def __init__(self, path: Path, use_keyring: bool) -> None:
        self._path = path
        self._use_keyring = use_keyring

    def get(self, name: str) -> str | None:
        stored = self._in_file(name)
        if self._use_keyring and _is_long(stored.get(name) or ""):
            self._move_to_keyring(name)
        # The file holds a secret only when the keyring refused it, so it is the newer one.
        with suppress(_KeyringError):
            value = stored.get(name) or self._in_keyring(name, stored)
            if value:
                return value
        return stored.get(_STAND_IN.format(name))

    def is_in_file(self, name: str) -> bool:
        """Return whether the secret is stored in the file, because no keyring took it."""
        return bool(self._in_file(name).get(name))

    def get_or_make(self, name: str, make: Callable[[], str]) -> str:
        """Make it only if there is none. One that is out of reach for now is never replaced."""
        with locked(self._path.with_suffix(".lock")):
            stored = self._in_file(name)
            stand_in = _STAND_IN.format(name)
            try:
                value = stored.get(name) or self._in_keyring(name, stored)
            except _KeyringError as error:
                # The first release wrote the file too, but did not note what the keyring took.
                unnoted = self._path.exists() and stand_in not in stored and not error.is_absent
                if name in stored or unnoted:
                    raise _locked() from error
                value = stored.get(stand_in)
                if not value:
                    self._write(stored | {stand_in: (value := make())})
                return value
            if value and name not in stored:
                with suppress(OSError):
                    self._write(stored | {name: None})
            value = value or stored.get(stand_in)
            if not value:
                self._set(name, value := make(), stored)
            return value

    def set(self, name: str, value: str | None) -> None:
        """Store a secret, or forget it when given None."""
        with locked(self._path.with_suffix(".lock")):
            self._set(name, value, self._in_file(name))

    def _set(self, name: str, value: str | None, stored: _Stored) -> None:
        # A copy of the usual folder only reads the keyring, or it would change the original's keys.
        was_in_keyring = stored.pop(name, "") is None and self._use_keyring
        stored.pop(_STAND_IN.format(name), None)
        taken = self._use_keyring and _to_keyring(name, value)
        if value:
            stored[name] = None if taken else value
        elif was_in_keyring and not taken:
            raise _locked()
        self._write(stored)

    def _move_to_keyring(self, name: str) -> None:
        """Earlier releases left a secret in the file if it was too long for one entry."""
        with suppress(OSError), locked(self._path.with_suffix(".lock")):
            stored = self._in_file(name)
            if stored.get(name) and _to_keyring(name, stored[name]):
                self._write(stored | {name: None})

    def _write(self, stored: _Stored) -> None:
        write_atomically(self._path, json.dumps(stored).encode())

    def _in_file(self, wanted: str) -> _Stored:
        if not self._path.exists():
            return {}
        try:
            stored = read_json(self._path)
        except (ValueError, RecursionError) as error:
            raise self._damaged(str(error)) from error
        if not isinstance(stored, dict):
            raise self._damaged("it is not a JSON object")
        for name, value in stored.items():
            if not isinstance(value, str | None):
                raise self._damaged(f"the value of {name!r} is not text in quotes")
        # A name that holds an address is spelt exactly, so that no key goes to another server.
        if wanted.isidentifier() and (found := [stored.pop(n) for n in spellings(wanted, stored)]):
            stored[wanted] = found[-1]
        return {name: value and value.strip() for name, value in stored.items() if value != ""}

    def _damaged(self, cause: str) -> FitroomError:
        message = (
            f"The keys in {self._path} cannot be read: {cause}. "
            "Correct the file, or delete it and enter your keys again."
        )
        return FitroomError("bad_settings", message)

    def _in_keyring(self, name: str, stored: _Stored) -> str | None:
        if not (self._use_keyring or name in stored):  # the usual folder may have been moved
            return None
        import keyring

        try:
            entry = keyring.get_password(_SERVICE, name)
            parts = [keyring.get_password(_SERVICE, part) for part in _part_names(name, entry)]
        except Exception as error:  # each back end raises its own kinds
            _log.info("No keyring to read: %s", type(error).__name__)
            raise _KeyringError(isinstance(error, keyring.errors.NoKeyringError)) from error
        if not parts:
            return entry
        return None if None in parts else "".join(filter(None, parts))


def _is_long(value: str) -> bool:
    return len(value.encode("utf-16-le", "surrogatepass")) > _MAX_ENTRY_BYTES


def _part_names(name: str, entry: str | None) -> list[str]:
    """Return the entries that hold a split secret, or none if `entry` is the secret itself."""
    split = _SPLIT.fullmatch(entry or "")
    return [f"{name} ({split[2]} {n})" for n in range(int(split[1]))] if split else []


def _to_keyring(name: str, value: str | None) -> bool:
    """Store or delete a secret, and return whether that worked.

    The parts get new names and are written first, so a failure never mixes two secrets.
    """
    import keyring

    entry = value
    parts = []
    if value and _is_long(value):
        parts = [value[start : start + _PART_CHARS] for start in range(0, len(value), _PART_CHARS)]
        entry = f"fitroom: split into {len(parts)} parts, called {os.urandom(4).hex()}"
    written = []
    try:
        before = keyring.get_password(_SERVICE, name)
        for part_name, part in zip(_part_names(name, entry), parts, strict=False):
            keyring.set_password(_SERVICE, part_name, part)
            written.append(part_name)
        if entry:
            keyring.set_password(_SERVICE, name, entry)
        elif before:
            keyring.delete_password(_SERVICE, name)
    except Exception as error:
        _log.info("No keyring to write: %s", type(error).__name__)
        _delete_parts(written)
        return False
    _delete_parts(_part_names(name, before))
    return True


def _delete_parts(names: list[str]) -> None:
    import keyring

    for name in names:
        with suppress(Exception):  # each back end raises its own kinds
            keyring.delete_password(_SERVICE, name)


def _locked() -> FitroomError:
    message = (
        "The key is in the system's keyring, which is locked or out of reach. Unlock it and try "
        "again, or enter a new key in Settings or in secrets.json."
    )
    return FitroomError("keyring_locked", message, Fix.OPEN_SETTINGS)
