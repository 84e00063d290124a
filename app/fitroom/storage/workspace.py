"""One user's data: its folders, settings, secrets and store. Making one touches no disk."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import platformdirs

from fitroom.storage.database import Database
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
        if home := os.environ.get("FITROOM_HOME"):
            return cls(Path(home).expanduser().absolute())  # all data in one folder, secrets too
        return cls(platformdirs.user_data_path("fitroom", appauthor=False), use_keyring=True)

    def models_folder(self) -> Path:
        chosen = self.settings.read(FolderSettings).models
        return Path(chosen).expanduser() if chosen else self.home / "models"
