"""Reads rows straight from the pages of a damaged store, which SQLite may refuse to open at all.

The layout is that of https://www.sqlite.org/fileformat2.html. The schema may be lost, so a row's
table is told from the types of its values. A row that is not whole is left out.
"""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

Row = list[Any]  # The values in the order of the table's columns, of which the first is the id.
_PAGE = 4096  # SQLite's default, which Fitroom has never changed.
_TABLE_LEAF = 13
_MOST_IN_PAGE = _PAGE - 35
_LEAST_IN_PAGE = (_PAGE - 12) * 32 // 255 - 23
_JOURNAL_HEADER = 32
_FRAME_HEADER = 24
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}


def salvaged_rows(store: Path) -> Iterator[tuple[str, Row]]:
    """Yield the rows that hold the user's own work, each with the name of its table."""
    with ExitStack() as stack:
        pages = _Pages(store, stack)
        for number in pages.numbers():
            page = pages.read(number)
            if len(page) < _PAGE or page[0] != _TABLE_LEAF:
                continue
            for cell in range(min(int.from_bytes(page[3:5]), _PAGE // 4)):
                start = int.from_bytes(page[8 + 2 * cell : 10 + 2 * cell])
                try:
                    row = _row(pages, page, start)
                except (IndexError, ValueError, struct.error):
                    continue
                table = _table_of(row)
                if table:
                    yield table, row


class _Pages:
    """The newest version of each page, which is in the journal or else in the store."""

    def __init__(self, store: Path, stack: ExitStack) -> None:
        self._places: dict[int, tuple[BinaryIO, int]] = {}
        with suppress(FileNotFoundError):
            file = stack.enter_context(store.open("rb"))
            for index in range(store.stat().st_size // _PAGE):
                self._places[index + 1] = (file, index * _PAGE)
        with suppress(FileNotFoundError):
            self._add_journal(stack.enter_context(store.with_name(f"{store.name}-wal").open("rb")))

    def numbers(self) -> list[int]:
        return sorted(self._places)

    def read(self, number: int) -> bytes:
        if number not in self._places:
            return b""
        file, offset = self._places[number]
        file.seek(offset)
        return file.read(_PAGE)

    def _add_journal(self, journal: BinaryIO) -> None:
        """A frame counts if it has the journal's salt, and a commit comes with it or after it."""
        salt = journal.read(_JOURNAL_HEADER)[16:24]
        uncommitted: dict[int, tuple[BinaryIO, int]] = {}
        while True:
            frame = journal.read(_FRAME_HEADER + _PAGE)
            if len(frame) < _FRAME_HEADER + _PAGE or frame[8:16] != salt:
                return
            uncommitted[int.from_bytes(frame[:4])] = (journal, journal.tell() - _PAGE)
            if any(frame[4:8]):
                self._places |= uncommitted
                uncommitted = {}


def _row(pages: _Pages, page: bytes, start: int) -> Row:
    size, start = _varint(page, start)
    row_id, start = _varint(page, start)
    in_page = size
    if size > _MOST_IN_PAGE:
        in_page = _LEAST_IN_PAGE + (size - _LEAST_IN_PAGE) % (_PAGE - 4)
        if in_page > _MOST_IN_PAGE:
            in_page = _LEAST_IN_PAGE
    record = bytearray(page[start : start + in_page])
    following = int.from_bytes(page[start + in_page : start + in_page + 4])
    visited: set[int] = set()
    while len(record) < size:
        overflow = pages.read(following)
        if not overflow or following in visited:
            raise ValueError("The row's chain of pages is broken.")
        visited.add(following)
        record += overflow[4:]
        following = int.from_bytes(overflow[:4])
    values = _values(bytes(record[:size]))
    if values[0] is not None or row_id >= 1 << 31:
        raise ValueError("Every table that matters begins with its row id.")
    return [row_id, *values[1:]]


def _values(record: bytes) -> Row:
    end_of_types, at = _varint(record, 0)
    start = end_of_types
    values: Row = []
    while at < end_of_types:
        kind, at = _varint(record, at)
        if kind in _CONSTANTS:
            values.append(_CONSTANTS[kind])
            continue
        size = 8 if kind == 7 else _INTEGER_BYTES.get(kind, (kind - 12) // 2)
        content = record[start : start + size]
        start += size
        if kind in _INTEGER_BYTES:
            values.append(int.from_bytes(content, signed=True))
        elif kind == 7:
            values.append(struct.unpack(">d", content)[0])
        else:
            values.append(content.decode(errors="replace") if kind % 2 else content)
    if start != len(record):
        raise ValueError("The values do not fill the row.")
    return values


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """Return the number that begins at this place, and the place after it."""
    number = 0
    for place in range(at, at + 8):
        number = number << 7 | content[place] & 0x7F
        if content[place] < 0x80:
            return number, place + 1
    return number << 8 | content[at + 8], at + 9


def _table_of(row: Row) -> str | None:
    """A row of an earlier format lacks the last columns. The index's rows have ids above 2**32."""
    match row[1:]:
        case [str(), int(), str(), str(), _, int(), _, _, _, _, *_]:
            return "chats"
        case [int(), _, str(), str(), int(), int(), bytes(), *_]:
            return "attachments"
        case [int(), _, str(), str(), _, _, str(), str(), *_]:
            return "messages"
        case [str(), int() | None, int() | None]:
            return "erasures"
        case [str(), str()]:
            return "results"
        case [str()]:
            return "profiles"
    return None
