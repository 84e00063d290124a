"""Stores the profiles of every machine in SQLite. Each machine has one default for each model."""

import logging
import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from fitroom.core.errors import FitroomError
from fitroom.core.options import chosen
from fitroom.launch.profiles.profile import Origin, Profile, checked_name
from fitroom.storage.database import Database
from fitroom.storage.home_paths import from_stored, to_stored
from fitroom.storage.redaction import without_secret_flags

MAX_PROFILES = 2000
_OPTIONS_KEY = "wishes"  # part of the stored format
_log = logging.getLogger(__name__)


def all_profiles(database: Database, tell: Callable[[str], object] = _log.warning) -> list[Profile]:
    """Return every profile. `tell` gets a sentence for each one that cannot be read."""
    # Planning must work, and leave nothing behind, in a data folder that has no store yet.
    if not database.was_begun():
        return []
    with database.reading() as connection:
        return _read(connection, database.path.parent, tell)


def offered(profiles: Sequence[Profile], here: Origin) -> list[Profile]:
    """Return this machine's profiles for the model, then those of the most similar machine.

    The other machine's are never the default, and are left out if their name is in use here.
    """
    for_model = [profile for profile in profiles if profile.origin.has_model_of(here)]
    mine = own(for_model, here)
    others = [profile for profile in for_model if profile not in mine]
    if not others:
        return mine
    nearest = min(others, key=lambda profile: here.hardware.distance(profile.origin.hardware))
    borrowed = [
        replace(profile, is_default=False)
        for profile in own(others, nearest.origin)
        if not any(other.is_called(profile.name) for other in mine)
    ]
    return mine + borrowed


def save(database: Database, profile: Profile, overwrite: bool = False) -> Profile:
    """Add a profile, or change the one with its id. `overwrite` replaces one of the same name."""
    profile = replace(profile, name=checked_name(profile.name))
    with database.transaction() as connection:
        home = database.path.parent
        stored = _read(connection, home, _log.warning)
        if profile.id is None and len(stored) >= MAX_PROFILES:
            message = f"There are {MAX_PROFILES} profiles, which is the limit. Delete some first."
            raise FitroomError("too_many_profiles", message)
        for sibling in own(stored, profile.origin):
            if sibling.id == profile.id:
                continue
            if sibling.is_called(profile.name):
                if not overwrite:
                    message = f"This model already has a profile called “{sibling.name}”."
                    raise FitroomError("profile_exists", message)
                connection.execute("DELETE FROM profiles WHERE id = ?", (sibling.id,))
            elif sibling.is_default and profile.is_default:
                _write(connection, home, replace(sibling, is_default=False))
        return _write(connection, home, profile)


def delete(database: Database, profile: Profile) -> None:
    database.execute("DELETE FROM profiles WHERE id = ?", (profile.id,))


def own(profiles: Sequence[Profile], here: Origin) -> list[Profile]:
    """Return the profiles that were made for this model on this hardware."""
    return [
        profile
        for profile in profiles
        if profile.origin.has_model_of(here) and profile.origin.hardware.is_like(here.hardware)
    ]


def _read(
    connection: sqlite3.Connection, home: Path, tell: Callable[[str], object]
) -> list[Profile]:
    profiles = []
    for row in connection.execute("SELECT id, body FROM profiles ORDER BY id"):
        try:
            body = from_stored(msgspec.json.decode(row["body"], type=dict[str, object]), home)
            # A full disk can prevent the migration that removes secret flags.
            body |= {"options": without_secret_flags(body.get(_OPTIONS_KEY)), "id": row["id"]}
            profiles.append(msgspec.convert(body, Profile))
        except msgspec.DecodeError as error:  # one bad row must not stop every launch
            tell(f"Profile number {row['id']} cannot be read, so it is not used: {error}.")
    return profiles


def _write(connection: sqlite3.Connection, home: Path, profile: Profile) -> Profile:
    fields = msgspec.to_builtins(replace(profile, id=None))
    del fields["options"]
    fields[_OPTIONS_KEY] = chosen(profile.options)
    body = msgspec.json.encode(to_stored(fields, home)).decode()
    query = "INSERT OR REPLACE INTO profiles (id, body) VALUES (?, ?)"
    cursor = connection.execute(query, (profile.id, body))
    return replace(profile, id=cursor.lastrowid)
