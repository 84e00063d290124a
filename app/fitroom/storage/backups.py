"""The store's rolling backups, and the folder where a damaged store is set aside.

The caller holds the store's lock.
"""

import os
import re
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fitroom.storage import erasures
from fitroom.storage.files import replace_file
from fitroom.storage.migrations import wipe_secrets

GENERATIONS = 2
_UNSEEN = "unseen"  # stays in a set-aside folder until the user has chosen what to do
# A profile that was made again replaces its namesake, and a new default the old one.
_KEEP_WHAT_CAME_SINCE = """
    BEGIN IMMEDIATE;
    CREATE TEMP VIEW rivals AS SELECT old.id, new.body AS new_body,
        json_extract(old.body, '$.name') = json_extract(new.body, '$.name') AS is_namesake
        FROM main.profiles AS old JOIN since.profiles AS new
        ON json_extract(old.body, '$.origin.model') = json_extract(new.body, '$.origin.model');
    DELETE FROM main.profiles WHERE id IN (SELECT id FROM rivals WHERE is_namesake);
    UPDATE main.profiles SET body = json_set(body, '$.is_default', json('false'))
        WHERE id IN (SELECT id FROM rivals WHERE json_extract(new_body, '$.is_default'));
    DROP VIEW rivals;
    INSERT INTO main.profiles (body) SELECT body FROM since.profiles;
    INSERT INTO main.results (model, body) SELECT model, body FROM since.results;
    INSERT OR IGNORE INTO main.known_files SELECT * FROM since.known_files;
    REPLACE INTO main.pulled_models SELECT * FROM since.pulled_models;
    REPLACE INTO main.unfinished_pulls SELECT * FROM since.unfinished_pulls;
    REPLACE INTO main.calibration SELECT * FROM since.calibration;
    INSERT INTO main.erasures (kind, chat_id) SELECT DISTINCT kind, 0 FROM since.erasures;
    COMMIT;
"""


@dataclass(frozen=True)
class SetAside:
    folder: Path
    backup: Path | None  # the newest one that is sound
    backup_time: float | None


def file_uri(path: Path) -> str:
    # SQLite takes a Windows share's server as part of the path, and refuses it as a host.
    return re.sub(r"^file://(?!/)", "file:////", path.absolute().as_uri())


def read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{file_uri(path)}?mode=ro", uri=True, timeout=30)


def is_sound(path: Path) -> bool:
    try:
        with closing(read_only(path)) as connection:
            has_tables = connection.execute("SELECT 1 FROM sqlite_master").fetchone()
            verdict = connection.execute("PRAGMA quick_check(1)").fetchone()
            return bool(has_tables) and verdict == ("ok",)
    except sqlite3.DatabaseError:
        return False


def remove_copy(path: Path) -> None:
    """Delete a store that is not in use, with any journal that lies beside it."""
    for ending in ("-journal", "-wal", "-shm", ""):
        path.with_name(path.name + ending).unlink(missing_ok=True)


def copy_store(source: sqlite3.Connection, target: Path) -> None:
    remove_copy(target)
    with closing(sqlite3.connect(target)) as copy:
        source.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")  # one file, complete in itself


def add_rows_of(later: Path, restored: sqlite3.Connection) -> None:
    """Keep all but the chats of the store that was begun after the damage."""
    restored.execute("ATTACH ? AS since", (os.fsencode(later),))
    try:
        with restored:
            restored.executescript(_KEEP_WHAT_CAME_SINCE)
    finally:
        restored.execute("DETACH since")


class Backups:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._folder = store.parent / "backups"
        self._damaged = store.parent / "damaged"
        self._files = [self._folder / f"{store.stem}-{n + 1}.db" for n in range(GENERATIONS)]

    def age_s(self) -> float | None:
        """How old the newest backup is; None when there is none."""
        times = [file.stat().st_mtime for file in self._files if file.exists()]
        return abs(time.time() - max(times)) if times else None

    def add(self, source: sqlite3.Connection) -> bool:
        """Return False, and keep the older backups as they are, if the store is not sound."""
        self._folder.mkdir(exist_ok=True)
        draft = self._folder / "draft.db"
        try:
            copy_store(source, draft)
            if not is_sound(draft):
                return False
            newer_files = [draft, *self._files[:-1]]
            for newer, older in reversed(list(zip(newer_files, self._files, strict=True))):
                if newer.exists():
                    replace_file(newer, older)
        finally:
            draft.unlink(missing_ok=True)
        return True

    def replace_all(self, source: sqlite3.Connection, last_erasure_id: int) -> bool:
        """Make every backup a new copy. Return False, and keep them, if the store is not sound.

        Each is replaced in one step, so there are as many sound backups as before at any moment.
        """
        self._folder.mkdir(exist_ok=True)
        draft = self._folder / "draft.db"
        try:
            copy_store(source, draft)
            if not is_sound(draft):
                return False
            with closing(sqlite3.connect(draft)) as copy, copy:
                erasures.mark_done(copy, last_erasure_id)
            replace_file(draft, self._files[0])
            for older in self._files[1:]:
                shutil.copyfile(self._files[0], draft)
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
                replace_file(draft, older)
        finally:
            remove_copy(draft)
        return True

    def wipe_secrets(self) -> None:
        for file in filter(Path.exists, self._files):
            with suppress(OSError, sqlite3.DatabaseError):  # it is then gone when they roll over
                made = file.stat()
                with closing(sqlite3.connect(file)) as backup:
                    wipe_secrets(backup)
                os.utime(file, ns=(made.st_atime_ns, made.st_mtime_ns))

    def set_aside(self) -> Path:
        """Move the store away with its backups, which a new store's would otherwise replace."""
        self._damaged.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._damaged, prefix=time.strftime("%Y%m%d-%H%M%S-")))
        try:
            with suppress(FileNotFoundError):
                self._store.rename(folder / self._store.name)
        except OSError:
            folder.rmdir()
            raise
        (folder / _UNSEEN).touch()
        companions = [self._store.with_name(self._store.name + end) for end in ("-wal", "-shm")]
        for file in (*companions, *self._files):
            if file.exists():
                file.rename(folder / file.name)
        return folder

    def unseen(self) -> SetAside | None:
        marks = sorted(self._damaged.glob(f"*/{_UNSEEN}"))
        if not marks:
            return None
        folder = marks[-1].parent
        backup = self.newest_sound(folder)
        return SetAside(folder, backup, backup.stat().st_mtime if backup else None)

    def settled_folders(self) -> list[Path]:
        """Return the set-aside folders that were restored or dismissed, oldest first."""
        folders = sorted(path for path in self._damaged.glob("*") if path.is_dir())
        return [folder for folder in folders if not (folder / _UNSEEN).exists()]

    def files_in(self, folder: Path) -> list[Path]:
        """Return the paths that backups have in a set-aside folder, newest first."""
        return [folder / file.name for file in self._files]

    def newest_sound(self, folder: Path) -> Path | None:
        return next(filter(is_sound, self.files_in(folder)), None)

    def is_unseen(self, damaged: SetAside) -> bool:
        return (damaged.folder / _UNSEEN).exists()

    def mark_seen(self, damaged: SetAside) -> None:
        (damaged.folder / _UNSEEN).unlink(missing_ok=True)
