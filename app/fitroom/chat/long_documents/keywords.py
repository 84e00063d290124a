"""Finds passages by their words, with SQLite's FTS5 and its BM25.

The index lives only in memory. It takes about a second for 1,000 pages, and so leaves nothing on
the disk that would have to be erased with its document.
"""

import re
import sqlite3
import threading
import unicodedata
from collections.abc import Iterator, Sequence

from fitroom.chat.conversation import Attachment, Passage
from fitroom.chat.long_documents.passages import split
from fitroom.chat.search import UNSPACED
from fitroom.core.task import Progress, Task

_MAX_QUERY_TERMS = 300
_MANY_PASSAGES = 200
_UNSPACED_RUN = re.compile(f"{UNSPACED.pattern}+")
_CAMEL_CASE = re.compile(r"\b[A-Za-z][a-z\d]{1,40}(?:[A-Z][a-z\d]{1,40}){1,8}\b")
_HUMP = re.compile(r"(?=[A-Z])")
# Marks count as letters, or a word in an Indic script would fall apart at each vowel.
_SCHEMA = """
    PRAGMA temp_store = MEMORY;
    CREATE VIRTUAL TABLE passages USING fts5(
        words, content = '',
        tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
    );
"""


class KeywordIndex:
    """An index of some documents. Any thread may use it."""

    def __init__(self, documents: Sequence[Attachment], task: Task) -> None:
        self.passages: list[Passage] = []
        self._lock = threading.Lock()
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.executescript(_SCHEMA)
        with self._db:
            insert = "INSERT INTO passages (rowid, words) VALUES (?, ?)"
            self._db.executemany(insert, self._rows(documents, task))

    def __del__(self) -> None:
        self._db.close()

    def search(self, query: str, limit: int, most_terms: int) -> list[int]:
        """Return the numbers of the passages that match best, the best first.

        Only the rarest terms are used. The others would cost time, and hardly change the order.
        """
        with self._lock:
            terms = self._telling_terms(query)[:most_terms]
            if not terms:
                return []
            rows = self._db.execute(
                "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY rank LIMIT ?",
                (" OR ".join(terms), limit),
            )
            return [row[0] for row in rows]

    def _rows(self, documents: Sequence[Attachment], task: Task) -> Iterator[tuple[int, str]]:
        for document in documents:
            task.report(Progress(f"Indexing {document.name}"))
            for passage in split(document):
                task.cancel.check()
                self.passages.append(passage)
                yield len(self.passages) - 1, _searchable(f"{passage.place}\n{passage.text}")

    def _telling_terms(self, query: str) -> list[str]:
        """Return the query's terms, the rarest first, quoted so that none is an operator."""
        letters = (c if unicodedata.category(c)[0] in "LNM" else " " for c in _searchable(query))
        words = list(dict.fromkeys("".join(letters).lower().split()))
        counts = {}
        for word in words[:_MAX_QUERY_TERMS]:
            term = f'"{word}"'
            count = self._db.execute("SELECT count(*) FROM passages(?)", (term,)).fetchone()[0]
            if count:
                counts[term] = count
        # BM25 gives no weight to a term that is in half of the passages.
        too_common = max(len(self.passages) // 2, _MANY_PASSAGES)
        rarest = sorted(counts, key=counts.__getitem__)
        return [term for term in rarest if counts[term] < too_common] or rarest[:1]


def _searchable(text: str) -> str:
    """Spell a text so that FTS5 finds its words, also where no spaces part them."""
    if not text.isascii():
        text = _UNSPACED_RUN.sub(_characters_and_pairs, unicodedata.normalize("NFKC", text))
    return _CAMEL_CASE.sub(lambda name: f"{name[0]} {_HUMP.sub(' ', name[0])}", text)


def _characters_and_pairs(match: re.Match[str]) -> str:
    """Most Chinese and Japanese words have one or two characters, and longer ones hold pairs."""
    run = match[0]
    return f" {' '.join(run)} {' '.join(map(str.__add__, run, run[1:]))} "
