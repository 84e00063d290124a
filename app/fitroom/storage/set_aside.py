"""Erases what the user has deleted from the folders where a damaged store was set aside.

A damaged file cannot be edited. So where one may hold deleted words, its rows that no backup has
are copied into a sound `rescued.db`, and the file is removed. Ids are never used twice in a store,
so those rows are the ones with an id above the backup's last.

If the store in use was restored from a folder's backup, every other row of that folder is either
in the store or was deleted, and the folder needs only `rescued.db`. Any other folder shares no chat
with the store. It keeps its backup, and loses only what was deleted before the damage.

The caller holds the store's lock. Each step can be repeated after a kill.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fitroom.storage import erasures
from fitroom.storage.backups import Backups, read_only, remove_copy
from fitroom.storage.erasures import Deleted, Erasure
from fitroom.storage.files import replace_file
from fitroom.storage.migrations import latest_version, migrate, version_of
from fitroom.storage.salvage import Row, salvaged_rows

SINCE = "since.db"  # The store that was begun after the damage, while a restore reads it.
# Earlier releases left this in each folder that they restored.
_SINCE_OF_EARLIER_RELEASES = "before-restoring.db"
_RESCUED = "rescued.db"
_ERASED = "erased"  # Marks a folder that was not restored, once nothing deleted is left in it.
_CHAT_DELETED_AT = 10  # The place of that column.
# The later messages of a chat that the backup has are rescued under this title, and go with it.
_CONTINUED = "The rescued end of a chat"


@dataclass(frozen=True)
class _LastIds:
    chat: int = 0
    message: int = 0


@dataclass
class _Deletions:
    """What a damaged store says had been deleted from it, and was not erased yet."""

    exist: bool = False
    chats: set[int] = field(default_factory=set)
    titles: dict[int, str] = field(default_factory=dict)  # Of the chats that are not deleted.
    messages: set[tuple[int, int]] = field(default_factory=set)  # Each is a chat's id and its own.


def note_restoring(restored: sqlite3.Connection, damaged_store: Path) -> None:
    """Prepare a copy of a backup to become the store. What was deleted since does not come back."""
    _note_origin(restored, damaged_store.parent, _last_ids(restored))
    deletions = _deletions_in(damaged_store)
    _apply(restored, deletions)
    if deletions.exist:
        erasures.note(restored, Deleted.EARLIER, None)


def erase_set_aside(db: sqlite3.Connection, store: Path, due: Sequence[Erasure]) -> None:
    """Erase from every folder but those about which the user has yet to decide."""
    backups = Backups(store)
    _adopt_earlier_restores(db, backups)
    origins = {row[0]: _LastIds(*row[1:]) for row in db.execute("SELECT * FROM restored_from")}
    for folder in backups.settled_folders():
        remove_copy(folder / SINCE)
        last = origins.get(folder.name)
        if last is None:
            _erase_unrestored(folder / store.name, backups)
        elif any(each.chat_id is None or 0 < each.chat_id <= last.chat for each in due):
            _erase_restored(db, folder / store.name, backups, last)


def _adopt_earlier_restores(db: sqlite3.Connection, backups: Backups) -> None:
    """Record the restores that earlier releases made, back to the last time that none was."""
    for folder in reversed(backups.settled_folders()):
        if db.execute("SELECT 1 FROM restored_from WHERE folder = ?", (folder.name,)).fetchone():
            continue
        backup = backups.newest_sound(folder)
        if backup is None or not (folder / _SINCE_OF_EARLIER_RELEASES).exists():
            return
        with closing(read_only(backup)) as copy:
            last = _last_ids(copy)
        now = _last_ids(db)
        if now.chat < last.chat or now.message < last.message:  # That restore failed.
            return
        _note_origin(db, folder, last)


def _erase_restored(
    db: sqlite3.Connection, damaged_store: Path, backups: Backups, last: _LastIds
) -> None:
    folder = damaged_store.parent
    _rescue(damaged_store, last, _deletions_in(damaged_store))
    for file in (*backups.files_in(folder), folder / _SINCE_OF_EARLIER_RELEASES):
        remove_copy(file)
    kept = {row[0] for row in db.execute("SELECT id FROM chats")}
    with closing(sqlite3.connect(folder / _RESCUED)) as rescued:
        with rescued:
            rows = rescued.execute("SELECT id FROM chats WHERE title = ?", (_CONTINUED,))
            continued = {row[0] for row in rows if row[0] <= last.chat}
            erasures.remove_chats(rescued, continued - kept)
        if erasures.pending(rescued):
            _rewrite(rescued)


def _erase_unrestored(damaged_store: Path, backups: Backups) -> None:
    folder = damaged_store.parent
    if (folder / _ERASED).exists():
        return
    deletions = _deletions_in(damaged_store)
    backup = backups.newest_sound(folder)
    last = _LastIds()
    if backup:
        with closing(sqlite3.connect(backup)) as copy:
            if version_of(copy) > latest_version():
                return
            migrate(copy)
            last = _last_ids(copy)
            with copy:
                _apply(copy, deletions)
            _rewrite(copy)
        for other in backups.files_in(folder):
            if other != backup:
                remove_copy(other)
    if deletions.exist:
        _rescue(damaged_store, last, deletions)
    (folder / _ERASED).touch()


def _deletions_in(damaged_store: Path) -> _Deletions:
    deletions = _Deletions()
    for table, row in salvaged_rows(damaged_store):
        if table == "chats" and row[_CHAT_DELETED_AT] is None:
            deletions.titles[row[0]] = row[1]
        elif table == "chats":
            deletions.exist = True
            deletions.chats.add(row[0])
        elif table == "erasures" and row[1] in tuple(Deleted):
            deletions.exist = True
            erasure = Erasure(*row)
            if erasure.chat_id and erasure.message_id:
                deletions.messages.add((erasure.chat_id, erasure.message_id))
            elif erasure.chat_id and erasure.kind == Deleted.CHAT:
                deletions.chats.add(erasure.chat_id)
    return deletions


def _apply(backup: sqlite3.Connection, deletions: _Deletions) -> None:
    """Make the deletions in a backup too, and keep a chat whose deletion was undone after it."""
    for chat_id, title in deletions.titles.items():
        backup.execute(
            "UPDATE chats SET deleted_at = NULL, "
            "title = CASE title WHEN '' THEN '' ELSE ? END WHERE id = ?",
            (title, chat_id),
        )
    erasures.remove_chats(backup, deletions.chats.union(erasures.deleted_chats(backup)))
    for chat_id, message_id in deletions.messages:
        erasures.remove_message(backup, chat_id, message_id)


def _rescue(damaged_store: Path, last: _LastIds, deletions: _Deletions) -> None:
    """Replace a damaged store by a sound one with the rows that its backup lacks."""
    target = damaged_store.with_name(_RESCUED)
    if not target.exists():
        draft = damaged_store.with_name("draft.db")
        remove_copy(draft)
        with closing(sqlite3.connect(draft)) as rescued:
            migrate(rescued)
            with rescued:
                _copy_newer_rows(damaged_store, rescued, last, deletions.chats)
        replace_file(draft, target)
    remove_copy(damaged_store)


def _copy_newer_rows(
    damaged_store: Path, rescued: sqlite3.Connection, last: _LastIds, deleted: set[int]
) -> None:
    chats: dict[int, Row] = {}
    in_backup: set[int] = set()  # The chats that have messages there.
    with_newer_messages: set[int] = set()
    for table, row in salvaged_rows(damaged_store):
        if table in ("profiles", "results"):
            _insert(rescued, table, row)
        elif table == "chats":
            chats[row[0]] = row
        elif table == "erasures" or row[1] in deleted:
            continue
        elif table == "attachments":
            is_newer = row[2] > last.message if isinstance(row[2], int) else row[1] > last.chat
            if is_newer:
                _insert(rescued, table, row)
        elif row[0] <= last.message:
            in_backup.add(row[1])
        else:
            _insert(rescued, table, row)
            with_newer_messages.add(row[1])
            if isinstance(row[2], int) and row[2] <= last.message:
                in_backup.add(row[1])
    newer_chats = {chat_id for chat_id in chats if chat_id > last.chat}
    for chat_id in (with_newer_messages | newer_chats) - deleted:
        title = _CONTINUED if chat_id in in_backup else "A rescued chat"
        stand_in = [chat_id, title, 0, "{}", "", None, 0, 0, 0]
        _insert(
            rescued, "chats", stand_in if chat_id in in_backup else chats.get(chat_id, stand_in)
        )
    rescued.execute("DELETE FROM attachments WHERE chat_id NOT IN (SELECT id FROM chats)")
    rescued.execute(
        "UPDATE messages SET parent_id = NULL WHERE parent_id NOT IN (SELECT id FROM messages)"
    )


def _insert(db: sqlite3.Connection, table: str, row: Row) -> None:
    columns = [column[1] for column in db.execute(f"PRAGMA table_info({table})")][: len(row)]
    marks = ", ".join("?" * len(columns))
    with suppress(sqlite3.IntegrityError):  # The damage has reached into this row.
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})"
        db.execute(statement, row[: len(columns)])


def _rewrite(copy: sqlite3.Connection) -> None:
    with copy:
        erasures.rebuild_index(copy)
    copy.execute("VACUUM")
    with copy:
        copy.execute("DELETE FROM erasures")


def _note_origin(db: sqlite3.Connection, folder: Path, last: _LastIds) -> None:
    values = (folder.name, last.chat, last.message)
    db.execute("INSERT OR REPLACE INTO restored_from VALUES (?, ?, ?)", values)


def _last_ids(db: sqlite3.Connection) -> _LastIds:
    last = {row[0]: row[1] for row in db.execute("SELECT name, seq FROM sqlite_sequence")}
    return _LastIds(last.get("chats", 0), last.get("messages", 0))
