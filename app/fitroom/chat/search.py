"""Full-text search over every message."""

import re
import sqlite3
import unicodedata
from dataclasses import replace

from fitroom.chat.conversation import Summary

MAX_RESULTS = 200
_MAX_WORDS = 16
_EXCERPT_CHARS = 90
# Scripts that are written without spaces: Thai, Lao, kana, Hangul and the Han ideographs.
# Each of their characters is indexed as a word, and a query for several becomes a phrase.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]"
)
_ACCENTS = re.compile("[\u0300-\u036f]")


def _spaced(text: str) -> str:
    return text if text.isascii() else UNSPACED.sub(r" \g<0> ", text)


def _folded(text: str) -> str:
    """Remove case and accents, as the index does."""
    if text.isascii():
        return text.lower()
    return _ACCENTS.sub("", unicodedata.normalize("NFD", text.casefold()))


def index(connection: sqlite3.Connection, chat_id: int, message_id: int, text: str) -> None:
    """Add a message to the index. The row id holds the chat's id above the message's id."""
    connection.execute(
        "INSERT OR REPLACE INTO message_words (rowid, words) VALUES (?, ?)",
        ((chat_id << 32) + message_id, _spaced(text)),
    )


def search(connection: sqlite3.Connection, chats: list[Summary], query: str) -> list[Summary]:
    """Return the chats whose title, or one of whose messages, holds every word of the query."""
    words = query.replace("\0", " ").split()[:_MAX_WORDS]
    hits = _hits(connection, words)
    folded = [_folded(word) for word in words]
    found = [c for c in chats if c.id in hits or all(w in _folded(c.title) for w in folded)]
    results = []
    for chat in found[:MAX_RESULTS]:
        message_id = hits.get(chat.id)
        if message_id:
            excerpt = _excerpt(connection, message_id, words)
            chat = replace(chat, message_id=message_id, excerpt=excerpt)
        results.append(chat)
    return results


def _hits(connection: sqlite3.Connection, words: list[str]) -> dict[int, int]:
    """Return the id of the newest matching message, by chat id."""
    words = [word for word in words if any(map(str.isalnum, word))]
    if not words:
        return {}
    # Quotes keep a word from being read as an operator. The last word may be unfinished, so it
    # matches as a prefix, unless it is a single letter, which would match too much.
    phrases = " ".join('"' + _spaced(word).replace('"', '""') + '"' for word in words)
    unfinished = "*" if len(words[-1]) > 1 else ""
    rows = connection.execute(
        "SELECT rowid >> 32, max(rowid) & 0xFFFFFFFF FROM message_words "
        "WHERE message_words MATCH ? GROUP BY 1",
        (phrases + unfinished,),
    )
    return dict(map(tuple, rows))


def _excerpt(connection: sqlite3.Connection, message_id: int, words: list[str]) -> str:
    row = connection.execute("SELECT content FROM messages WHERE id = ?", (message_id,)).fetchone()
    content: str = row[0] if row else ""
    start = max(content.lower().find(words[0].lower()) - 12, 0)
    excerpt = " ".join(content[start : start + _EXCERPT_CHARS].split())
    return f"…{excerpt}" if start else excerpt
