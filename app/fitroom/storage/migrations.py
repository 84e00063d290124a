"""Brings a store up to date with the numbered scripts in resources/migrations."""

import json
import sqlite3
from pathlib import Path

from fitroom.storage.redaction import without_secret_flags
from fitroom.storage.resources import resource

_FIRST_WITH_PROFILES, FIRST_WITHOUT_SECRETS = 4, 5  # formats


def scripts() -> dict[int, Path]:
    return {int(path.name[:3]): path for path in sorted(resource("migrations").glob("*.sql"))}


def latest_version() -> int:
    return max(scripts(), default=0)


def version_of(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    return version


def migrate(connection: sqlite3.Connection) -> None:
    """Each script takes effect whole, with its number, or not at all."""
    version = version_of(connection)
    connection.create_function("without_secret_flags", 1, _without_secret_flags)
    for number, script in scripts().items():
        if number > version:
            sql = script.read_text(encoding="utf-8")
            with connection:
                connection.executescript(
                    f"BEGIN IMMEDIATE;\n{sql}\n;PRAGMA user_version = {number}; COMMIT;"
                )


def wipe_secrets(connection: sqlite3.Connection) -> None:
    """Do to an old backup what format 5 did to the store, and leave its format as it is."""
    if _FIRST_WITH_PROFILES <= version_of(connection) < FIRST_WITHOUT_SECRETS:
        connection.create_function("without_secret_flags", 1, _without_secret_flags)
        connection.executescript(
            "UPDATE profiles SET body = without_secret_flags(body);"
            "UPDATE results SET body = without_secret_flags(body); VACUUM;"
        )


def _without_secret_flags(body: str) -> str:
    try:
        return json.dumps(without_secret_flags(json.loads(body)))
    except (ValueError, TypeError):  # its reader skips an unreadable row
        return body
