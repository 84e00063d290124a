"""The store's list of deletions whose words have yet to be erased from the files.

Deleting a row is not enough, even with `secure_delete`. The search index keeps a deleted word until
it is rebuilt, a page keeps stale copies of rows that have moved until the store is vacuumed, and
the journal keeps old pages until it is truncated. Each deletion is therefore noted in its own
transaction, and the note is removed only when all of that is done. A kill loses no note.
"""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Deleted(StrEnum):
    CHAT = "chat"
    MESSAGE = "message"
    EARLIER = "earlier"  # Whatever an earlier release deleted.
    DETAIL = "detail"  # A title, or a draft's attachment. These are not indexed, and never sent.
    TYPING = "typing"  # Words of a draft. The message box can undo that until the window closes.


@dataclass(frozen=True)
class Erasure:
    id: int
    kind: str
    chat_id: int | None
    message_id: int | None

    @property
    def is_of_messages(self) -> bool:
        """Return whether the words may also be in the index, a saved prompt or the log."""
        return self.kind not in (Deleted.DETAIL, Deleted.TYPING)


def note(
    db: sqlite3.Connection, kind: Deleted, chat_id: int | None, message_id: int | None = None
) -> None:
    """Note a deletion. The note replaces an equal one, and always has a new, higher id."""
    values = (kind.value, chat_id, message_id)
    db.execute("DELETE FROM erasures WHERE kind = ? AND chat_id IS ? AND message_id IS ?", values)
    db.execute("INSERT INTO erasures (kind, chat_id, message_id) VALUES (?, ?, ?)", values)


def pending(db: sqlite3.Connection) -> list[Erasure]:
    """Return the notes, oldest first."""
    rows = db.execute("SELECT id, kind, chat_id, message_id FROM erasures ORDER BY id")
    return [Erasure(*row) for row in rows]


def mark_done(db: sqlite3.Connection, last_id: int) -> None:
    db.execute("DELETE FROM erasures WHERE id <= ?", (last_id,))


def deleted_chats(db: sqlite3.Connection) -> list[int]:
    """Return the ids of the chats that are kept only for undo."""
    return [row[0] for row in db.execute("SELECT id FROM chats WHERE deleted_at NOT NULL")]


def remove_chats(db: sqlite3.Connection, chat_ids: Iterable[int]) -> None:
    """Delete chats for good. A row's id in the index holds the chat's id above the message's."""
    for chat_id in chat_ids:
        span = (chat_id << 32, (chat_id + 1) << 32)
        db.execute("DELETE FROM message_words WHERE rowid >= ? AND rowid < ?", span)
        db.execute("DELETE FROM attachments WHERE chat_id = ?", (chat_id,))
        db.execute("DELETE FROM messages WHERE chat_id = ?", (chat_id,))
        db.execute("DELETE FROM chats WHERE id = ?", (chat_id,))
        note(db, Deleted.CHAT, chat_id)


def remove_message(db: sqlite3.Connection, chat_id: int, message_id: int) -> None:
    """Delete a message for good. Its replies become replies to its parent.

    The summaries that were made after it on its branches may hold its words, so they go too.
    """
    db.execute(
        "UPDATE messages SET summary = NULL WHERE summary NOT NULL AND id IN ("
        "WITH RECURSIVE later (id) AS (SELECT :message UNION SELECT messages.id FROM later "
        "JOIN messages ON chat_id = :chat AND parent_id = later.id) SELECT id FROM later)",
        {"chat": chat_id, "message": message_id},
    )
    db.execute(
        "UPDATE messages SET parent_id = (SELECT parent_id FROM messages WHERE id = :message) "
        "WHERE chat_id = :chat AND parent_id = :message",
        {"chat": chat_id, "message": message_id},
    )
    db.execute("DELETE FROM messages WHERE id = ?", (message_id,))
    db.execute(
        "DELETE FROM attachments WHERE chat_id = ? AND message_id = ?", (chat_id, message_id)
    )
    db.execute("DELETE FROM message_words WHERE rowid = ?", ((chat_id << 32) + message_id,))
    note(db, Deleted.MESSAGE, chat_id, message_id)


def remove_unused_vectors(db: sqlite3.Connection) -> None:
    """Delete the vectors of a document that was changed. A trigger covers one that is deleted."""
    db.execute(
        "DELETE FROM passage_vectors WHERE NOT EXISTS "
        "(SELECT 1 FROM attachments WHERE digest = passage_vectors.digest)"
    )


def rebuild_index(db: sqlite3.Connection) -> None:
    """Make the search index again from the messages that are left.

    FTS5's own `secure-delete` needs SQLite 3.42, which many a Python 3.11 lacks. Its `optimize`
    is quicker than this, but does not promise to drop the words of deleted rows.
    """
    db.execute("INSERT INTO message_words (message_words) VALUES ('rebuild')")
