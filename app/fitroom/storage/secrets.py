"""Keys and tokens: in the system's keyring, or else in a file that only the owner can read."""

import json
import logging
from pathlib import Path

from fitroom.domain.errors import FitroomError
from fitroom.storage.files import read_text, write_atomically
from fitroom.storage.locks import locked

_SERVICE = "fitroom"
_log = logging.getLogger(__name__)


class Secrets:
    def __init__(self, path: Path, use_keyring: bool) -> None:
        self._path = path
        self._use_keyring = use_keyring

    def get(self, name: str) -> str | None:
        # The file holds a secret only when the keyring refused it, so it is the newer one.
        return self._in_file().get(name) or self._in_keyring(name)

    def set(self, name: str, value: str | None) -> None:
        """Store a secret, or forget it when given None."""
        with locked(self._path.with_suffix(".lock")):
            stored = self._in_file()
            stored.pop(name, None)
            if not self._to_keyring(name, value) and value:
                stored[name] = value
            write_atomically(self._path, json.dumps(stored).encode())

    def _in_file(self) -> dict[str, str]:
        if not self._path.exists():
            return {}
        try:
            return dict(json.loads(read_text(self._path)))
        except (ValueError, TypeError) as error:
            message = f"{self._path} is damaged. Delete it, and enter your keys again."
            raise FitroomError("bad_settings", message) from error

    def _in_keyring(self, name: str) -> str | None:
        if not self._use_keyring:
            return None
        import keyring

        try:
            return keyring.get_password(_SERVICE, name)
        except Exception as error:  # each back end raises its own kinds
            _log.info("No keyring to read: %s", type(error).__name__)
            return None

    def _to_keyring(self, name: str, value: str | None) -> bool:
        if not self._use_keyring:
            return False
        import keyring

        try:
            if value:
                keyring.set_password(_SERVICE, name, value)
            else:
                keyring.delete_password(_SERVICE, name)
        except Exception as error:
            _log.info("No keyring to write: %s", type(error).__name__)
            return False
        return True
