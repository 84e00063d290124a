"""The SQLite store. Each thread has its own connection, and each feature its own queries."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fitroom.storage.locks import locked
from fitroom.storage.resources import resource


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._local = threading.local()

    def connection(self) -> sqlite3.Connection:
        """This thread's connection, which commits each statement outside `transaction`."""
        if not hasattr(self._local, "connection"):
            self._local.connection = self._open()
        connection: sqlite3.Connection = self._local.connection
        return connection

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.connection() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def _open(self) -> sqlite3.Connection:
        with locked(self.path.with_suffix(".lock")):
            connection = sqlite3.connect(self.path, timeout=30, isolation_level=None)
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA foreign_keys = ON")
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            for script in sorted(resource("migrations").glob("*.sql")):
                number = int(script.name[:3])
                if number > version:
                    sql = script.read_text(encoding="utf-8")
                    connection.executescript(
                        f"BEGIN; {sql} PRAGMA user_version = {number}; COMMIT;"
                    )
        return connection
