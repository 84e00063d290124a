"""One user's data: its folders, settings, secrets and store. Making one touches no disk."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import platformdirs

from fitroom.core.errors import FitroomError
from fitroom.storage.database import Database
from fitroom.storage.files import full_path
from fitroom.storage.secrets import Secrets
from fitroom.storage.settings import SettingsFile


@dataclass(frozen=True)
class FolderSettings:
    SECTION: ClassVar[str] = "folders"
    models: str | None = None


class Workspace:
    def __init__(self, home: Path, use_keyring: bool = False) -> None:
        self.home = home
        self.engines = home / "engines"
        self.cache = home / "cache"  # safe to delete
        self.logs = home / "logs"
        self.locks = home / "locks"
        self.settings = SettingsFile(home / "settings.json")
        self.secrets = Secrets(home / "secrets.json", use_keyring)
        self.database = Database(home / "fitroom.db")

    @classmethod
    def default(cls) -> "Workspace":
        home = os.environ.get("FITROOM_HOME")
        if home:  # All data is then in that one folder, with the secrets.
            return cls(Path(os.path.normpath(full_path(home))))
        return cls(_usual_home(), use_keyring=True)

    def prepare(self) -> None:
        """Make the folder, and close it to other users. On Windows the user's profile does that."""
        with suppress(OSError):  # the first real write reports the cause
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            mode = self.home.stat().st_mode
            is_everyones = mode & stat.S_ISVTX  # as /tmp is
            if os.name == "posix" and mode & 0o077 and not is_everyones:
                self.home.chmod(stat.S_IMODE(mode) & ~0o077)
        with suppress(OSError, FitroomError):  # as does the first real read
            self.settings.upgrade()

    def models_folder(self) -> Path:
        chosen = self.settings.read(FolderSettings).models
        return full_path(chosen) if chosen else self.home / "models"


def use_home(home: str) -> None:
    """Make this the data folder of this process and its children, as FITROOM_HOME does."""
    if Path(home) == _usual_home():
        os.environ.pop("FITROOM_HOME", None)
    else:
        os.environ["FITROOM_HOME"] = home


def _usual_home() -> Path:
    return platformdirs.user_data_path("fitroom", appauthor=False)
