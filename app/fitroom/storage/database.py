"""The SQLite store. Each thread has its own connection, and each feature its own queries.

A damaged store is set aside and a new one begun, so that everything else goes on working until
the user restores the backup. A store from a newer version is never written to. On a full
disk it can still be read.
"""

import errno
import gc
import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import cast

from fitroom.core.errors import FitroomError, explain
from fitroom.storage import erasures
from fitroom.storage.backups import (
    Backups,
    SetAside,
    add_rows_of,
    copy_store,
    file_uri,
    is_sound,
    read_only,
    remove_copy,
)
from fitroom.storage.erasures import Deleted, Erasure
from fitroom.storage.files import is_full
from fitroom.storage.locks import locked
from fitroom.storage.migrations import FIRST_WITHOUT_SECRETS, latest_version, migrate, version_of
from fitroom.storage.set_aside import SINCE, erase_set_aside, note_restoring

QUICK_BACKUP_BYTES = 64_000_000  # a store this small is copied without anybody noticing the wait
_SMALLEST_STORE_BYTES = 512
_DAY_S = 86_400
_BUSY_WAIT_S = 30
_STEPS_BETWEEN_LOOKS = 10_000  # Of SQLite's virtual machine, while slow work may have to give way.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_TROUBLE = {
    sqlite3.SQLITE_FULL: (
        "disk_full",
        "the disk is full. Free some space, such as by deleting a model",
    ),
    sqlite3.SQLITE_BUSY: ("store_busy", "another program holds it"),
    sqlite3.SQLITE_READONLY: ("store_unusable", "it is read-only"),
    sqlite3.SQLITE_CANTOPEN: ("store_unusable", "it cannot be opened"),
    sqlite3.SQLITE_IOERR: ("store_unusable", "the disk reported an error"),
}
_log = logging.getLogger(__name__)


class GaveWay(Exception):
    """Slow work was rolled back, because another thread wanted to write."""


class _Connection(sqlite3.Connection):
    inode: int | None = None
    no_room: bool = False  # it only reads, and the next use tries for a better one
    owner: object = None  # Its Database, whose end would close it while it is still in use.

    def __del__(self) -> None:
        self.close()


class _Closer:
    """Closes a thread's connection when the thread ends.

    A connection refers to itself, so it would otherwise wait for the garbage collector.
    """

    connection: _Connection | None = None

    def __del__(self) -> None:
        if self.connection:
            self.connection.close()


def _kind(error: sqlite3.Error) -> int:
    code: int = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF


@contextmanager
def unless_full() -> Iterator[None]:
    """For a write that may be left out on a full disk."""
    try:
        yield
    except (FitroomError, OSError) as error:
        is_past_a_limit = isinstance(error, OSError) and error.errno == errno.EFBIG
        if explain(error).code != "disk_full" and not is_past_a_limit:
            raise
        _log.warning("A change was not saved: the disk is full")


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._local = threading.local()
        self._backups = Backups(path)
        self._lock_path = path.with_suffix(".lock")
        self._condemned = path.with_suffix(".damaged")  # found damaged while it could not be moved
        self._writers: set[int] = set()  # The threads that are in a transaction, or wait for one.

    def connection(self) -> _Connection:
        """This thread's connection, which commits each statement outside `transaction`."""
        connection: _Connection | None = getattr(self._local, "connection", None)
        # Another thread or process may have set the file aside since.
        if connection is None or not (
            connection.in_transaction
            or (connection.inode == self._inode() and not connection.no_room)
        ):
            if connection and not connection.no_room:  # one without room may still be reading
                connection.close()
            connection = self._open()
            connection.owner = self
            self._local.connection = connection
            vars(self._local).setdefault("closer", _Closer()).connection = connection
        return connection

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """The connection, with damage and a failing disk put into words."""
        connection = self.connection()
        inode = self._local.connection.inode
        no_room = self._local.connection.no_room
        try:
            yield connection
        except sqlite3.DatabaseError as error:
            if _kind(error) in _DAMAGE:
                raise self._give_up(inode) from error
            if no_room:
                raise self._trouble(sqlite3.SQLITE_FULL) from error
            if _kind(error) in _TROUBLE:
                raise self._unusable(error) from error
            raise

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        self._writers.add(threading.get_ident())
        try:
            with self.reading() as connection, connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
        finally:
            self._writers.discard(threading.get_ident())

    @contextmanager
    def slow_work(self, gives_way: bool) -> Iterator[sqlite3.Connection]:
        """The connection for one long statement, which raises GaveWay if it holds up a writer."""
        with self.reading() as connection:
            if gives_way:
                connection.set_progress_handler(lambda: bool(self._writers), _STEPS_BETWEEN_LOOKS)
            try:
                yield connection
            except sqlite3.OperationalError as error:
                if _kind(error) == sqlite3.SQLITE_INTERRUPT:
                    raise GaveWay from error
                raise
            finally:
                connection.set_progress_handler(None, 0)

    def empty_journal(self) -> bool:
        """Move the journal's pages into the store. Return False if a reader still needs them."""
        with self.reading() as connection:
            # This copies without holding up writers. Truncating does hold them up while it waits.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            connection.execute("PRAGMA busy_timeout = 50")
            try:
                return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
            finally:
                connection.execute(f"PRAGMA busy_timeout = {_BUSY_WAIT_S * 1000}")

    def erase_from_copies(self, due: Sequence[Erasure]) -> None:
        """Erase from the backups and the set-aside copies. The store must be rewritten first."""
        with self.reading() as connection, locked(self._lock_path):
            sound = self._backups.replace_all(connection, due[-1].id)
            if sound:
                try:
                    erase_set_aside(connection, self.path, due)
                except sqlite3.DatabaseError as error:  # This says nothing of the store in use.
                    message = f"Cannot rewrite a copy in {self.path.parent / 'damaged'}: {error}."
                    raise FitroomError("store_unusable", message) from error
        if not sound:
            raise self._give_up(self._local.connection.inode)

    def disconnect(self) -> None:
        """Close this thread's connection, if it has one."""
        connection = vars(self._local).pop("connection", None)
        if connection is not None:
            connection.close()

    def execute(
        self, statement: str, values: Sequence[object] | Mapping[str, object] = ()
    ) -> list[sqlite3.Row]:
        with self.reading() as connection:
            return connection.execute(statement, values).fetchall()

    def was_changed_here(self) -> bool:
        """By this thread."""
        connection = getattr(self._local, "connection", None)
        return bool(connection and connection.total_changes)

    def check(self) -> None:
        """Read the whole store, and set it aside if it is damaged."""
        if not self.connection().no_room and not is_sound(self.path):
            self._give_up(self._inode())

    def was_begun(self) -> bool:
        """Whether there is anything to read, or to restore."""
        return self.path.exists() or self._backups.age_s() is not None

    def is_small(self) -> bool:
        return self.path.exists() and self.path.stat().st_size <= QUICK_BACKUP_BYTES

    def back_up(self, unless_younger_s: float = 0) -> None:
        """Add to the rolling backups. This also checks the whole store for damage."""
        with self.reading() as connection, locked(self._lock_path):
            age_s = self._backups.age_s()
            recent = age_s is not None and age_s < unless_younger_s
            sound = recent or self._backups.add(connection)
        if not sound:
            raise self._give_up(self._local.connection.inode)

    def set_aside(self) -> SetAside | None:
        """The damaged store that the user has not yet been told of, if there is one."""
        return self._backups.unseen()

    def restore(
        self,
        damaged: SetAside,
        add_chats: Callable[[sqlite3.Connection], object] = lambda restored: None,
    ) -> None:
        """Bring back the backup, and keep what was stored since. `add_chats` keeps the chats."""
        if damaged.backup is None:
            raise FitroomError("no_backup", "There is no sound backup to restore.")
        with (
            self.reading() as connection,
            locked(self._lock_path),
            closing(read_only(damaged.backup)) as backup,
            closing(sqlite3.connect("", isolation_level=None)) as merged,  # a temporary file
        ):
            if not self._backups.is_unseen(damaged):
                message = "Another Fitroom has already restored or dismissed this backup."
                raise FitroomError("not_damaged", message)
            self._refuse_newer(version_of(backup))
            backup.backup(merged)
            migrate(merged)
            since = damaged.folder / SINCE
            try:
                copy_store(connection, since)
                add_rows_of(since, merged)
            finally:
                remove_copy(since)
            with merged:
                merged.execute("BEGIN")
                note_restoring(merged, damaged.folder / self.path.name)
                add_chats(merged)
            merged.backup(connection)  # the only change, so a failure before it loses nothing
            self._backups.mark_seen(damaged)

    def start_afresh(self, damaged: SetAside) -> None:
        # The folder may hold what was deleted just before the damage. No chat has the id 0.
        with unless_full(), self.transaction() as connection:
            erasures.note(connection, Deleted.DETAIL, 0)
        self._backups.mark_seen(damaged)

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None

    def _open(self) -> _Connection:
        try:
            with locked(self._lock_path):
                return self._open_sound()
        except sqlite3.DatabaseError as error:
            if not self._is_full(error):
                raise self._unusable(error) from error
        except OSError:
            if not is_full(self.path.parent):
                raise
        try:
            return self._connect_without_room()
        except sqlite3.DatabaseError as error:
            raise self._trouble(sqlite3.SQLITE_FULL) from error

    def _open_sound(self) -> _Connection:
        try:
            if not self._is_usable():
                self._move_away()
            return self._connect()
        except sqlite3.DatabaseError as error:
            if _kind(error) not in _DAMAGE:
                raise
        self._move_away()
        return self._connect()

    def _connect_without_room(self) -> _Connection:
        """Even reading needs a small file beside the store, unless it is declared unchanging."""
        connect = partial(
            sqlite3.connect,
            uri=True,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
        )
        address = f"{file_uri(self.path)}?immutable=1"
        connection = cast(_Connection, connect(address if self.path.exists() else ":memory:"))
        self._refuse_newer(version_of(connection))
        if version_of(connection) == 0:  # there was no room to make one
            connection = cast(_Connection, connect(":memory:"))
            migrate(connection)
        connection.execute("PRAGMA query_only = ON")
        connection.row_factory = sqlite3.Row
        connection.no_room = True
        return connection

    def _is_full(self, error: sqlite3.Error) -> bool:
        """SQLite says so only for the store itself, and not for the files beside it."""
        vague = _kind(error) in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
        return _kind(error) == sqlite3.SQLITE_FULL or (vague and is_full(self.path.parent))

    def _is_usable(self) -> bool:
        if not self.path.exists():
            self._condemned.unlink(missing_ok=True)
            return not self.was_begun()  # a new store's backups would replace the lost one's
        size = self.path.stat().st_size
        if size < _SMALLEST_STORE_BYTES:  # SQLite may take it for new
            return size == 0 and self._backups.age_s() is None
        with closing(read_only(self.path)) as connection:
            self._refuse_newer(version_of(connection))
            connection.execute("SELECT 1 FROM sqlite_master").fetchall()
        return not self._condemned.exists()

    def _connect(self) -> _Connection:
        connection = sqlite3.connect(
            self.path,
            _BUSY_WAIT_S,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
        )
        try:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA secure_delete = ON")
            version = version_of(connection)
            if self._backup_is_due(version):
                with suppress(OSError, sqlite3.OperationalError):  # no room: the store still opens
                    self._backups.add(connection)
            migrate(connection)
            if 0 < version < FIRST_WITHOUT_SECRETS:
                self._backups.wipe_secrets()
                with suppress(sqlite3.OperationalError):
                    connection.execute("VACUUM")  # deleted profiles stayed in its free pages
        except BaseException:
            connection.close()
            raise
        connection.inode = self._inode()
        return connection

    def _backup_is_due(self, version: int) -> bool:
        """Before a migration, and daily for those who never open a chat."""
        if version < latest_version():
            return version > 0
        age_s = self._backups.age_s()
        return self.is_small() and (age_s is None or age_s > _DAY_S)

    def _refuse_newer(self, version: int) -> None:
        if version > latest_version():
            raise FitroomError(
                "store_too_new",
                f"{self.path} was written by a newer Fitroom, and has been left as it is. "
                "Update Fitroom to open your chats and profiles.",
            )

    def _give_up(self, inode: int | None) -> FitroomError:
        self.disconnect()
        with locked(self._lock_path):
            if inode == self._inode():
                self._move_away()
        message = (
            "Fitroom's store was damaged, and has been set aside. "
            "The Chat page offers its backup, as does `fitroom data restore`."
        )
        return FitroomError("store_damaged", message)

    def _move_away(self) -> None:
        gc.unfreeze()
        gc.collect()  # a dropped connection refers to itself, and so stays open until now
        try:
            folder = self._backups.set_aside()
        except PermissionError as error:  # Windows moves no file that is open
            self._condemned.touch()
            raise FitroomError(
                "store_in_use",
                f"{self.path} is damaged. Close every Fitroom and start it again: "
                "the file will be set aside, and its backup offered.",
            ) from error
        self._condemned.unlink(missing_ok=True)
        _log.warning("The store was damaged, and is now in %s", folder)

    def _unusable(self, error: sqlite3.Error) -> FitroomError:
        return self._trouble(
            sqlite3.SQLITE_FULL if self._is_full(error) else _kind(error), str(error)
        )

    def _trouble(self, kind: int, otherwise: str = "") -> FitroomError:
        code, cause = _TROUBLE.get(kind, ("store_unusable", otherwise))
        return FitroomError(code, f"Cannot use {self.path}: {cause}.")
