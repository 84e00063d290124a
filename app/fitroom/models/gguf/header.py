"""A bounded reader of GGUF headers: the settings and the tensor table, never the weights."""

import bisect
import os
import struct
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fitroom.core.errors import FitroomError
from fitroom.core.shape import Tensor
from fitroom.models.gguf.cursor import ByteSource, Cursor, damaged, truncated
from fitroom.models.gguf.types import BY_NUMBER, SHARED_WITH_A_FORK

# Each limit is at least twice what the largest published models need.
MAX_KEYS = 10_000
MAX_TENSORS = 30_000
MAX_STRINGS = 2_000_000  # in all the arrays together
MAX_NAME_BYTES = 1024
MAX_KEPT_ITEMS = 1024  # a longer array is skipped; one with an item for each layer is kept
MAX_KEPT_STRING_BYTES = 1_000_000
MAX_KEPT_BYTES = 16_000_000  # of memory, for all the values together

_ITEM_COST_BYTES = 64
_TAIL_BYTES = 64
_STRING = 8
_ARRAY = 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class Skipped:
    """Stands for an array or a string that was too long to keep."""

    length: int

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class Landmark:
    """The size and last bytes of a string array in a file that was read earlier.

    Quants of one model share a vocabulary, so the parser can jump to where it should end.
    """

    size_bytes: int
    tail: bytes


Landmarks = MutableMapping[str, Landmark]


@dataclass(frozen=True)
class Header:
    name: str  # of the file, for messages
    metadata: Mapping[str, Any]  # numbers, booleans, strings, tuples of them, or Skipped
    tensors: tuple[Tensor, ...]
    offsets: tuple[int, ...]  # of each tensor, counted from data_offset
    data_offset: int
    size_bytes: int  # of the whole file, when it is complete


class _LocalFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.name = str(path)
        self.size_bytes = os.fstat(file.fileno()).st_size
        self._file = file

    def read(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)


@contextmanager
def local_source(path: Path) -> Iterator[ByteSource]:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise FitroomError("not_gguf", f"{path} is not a file.")
        with path.open("rb") as file:
            yield _LocalFile(path, file)
    except OSError as error:
        if error.filename != str(path):
            raise
        raise FitroomError("unreadable_file", f"Cannot read {path}: {error.strerror}.") from error


def read_header(path: Path, landmarks: Landmarks | None = None) -> Header:
    """Read a local file's header, and check that the file is as long as the header says."""
    with local_source(path) as source:
        return parse_header(source, landmarks)


def parse_header(source: ByteSource, landmarks: Landmarks | None = None) -> Header:
    """Parse a header from any source of bytes.

    With `landmarks`, a vocabulary that was seen before is skipped, and this file's is added.
    """
    parser = _Parser(source, {} if landmarks is None else landmarks)
    try:
        header = parser.parse()
    except FitroomError as error:
        if not parser.jumped or error.code not in ("bad_gguf", "truncated_gguf"):
            raise
        parser = _Parser(source, {})  # the jump may have landed on similar bytes
        header = parser.parse()
    if source.size_bytes is not None and source.size_bytes < header.size_bytes:
        have = source.size_bytes
        need = header.size_bytes
        raise truncated(source.name, f"it has {have:,} of its {need:,} bytes")
    if landmarks is not None:
        landmarks.update(parser.learnt)
    return header


def aligned(size_bytes: int, alignment: int) -> int:
    """Round a size or an offset up to a multiple of `alignment`."""
    return (size_bytes + alignment - 1) // alignment * alignment


class _Parser:
    def __init__(self, source: ByteSource, landmarks: Mapping[str, Landmark]) -> None:
        self._cursor = Cursor(source)
        self._source = source
        self._landmarks = landmarks
        self._strings = 0
        self._kept_bytes = 0
        self.jumped = False
        self.learnt: dict[str, Landmark] = {}

    def parse(self) -> Header:
        self._signature()
        tensor_count, key_count = self._cursor.unpack("<QQ")
        self._limit(tensor_count, MAX_TENSORS, "tensors")
        self._limit(key_count, MAX_KEYS, "settings")
        metadata = {}
        for _ in range(key_count):
            key = self._name()
            if key in metadata:
                raise self._damaged(f"it has the setting {key!r} twice")
            metadata[key] = self._value(key)
        rows = [self._tensor_row() for _ in range(tensor_count)]
        if len({row[0] for row in rows}) < len(rows):
            raise self._damaged("two of its tensors have the same name")
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0 or alignment & (alignment - 1):
            raise self._damaged("its alignment is not a power of two")
        data_offset = aligned(self._cursor.offset, alignment)
        tensors = self._sized(rows, data_offset)
        offsets = tuple(row[3] for row in rows)
        ends = (data_offset + at + t.size_bytes for at, t in zip(offsets, tensors, strict=True))
        size_bytes = max(ends, default=self._cursor.offset)
        return Header(self._source.name, metadata, tensors, offsets, data_offset, size_bytes)

    def _signature(self) -> None:
        name = self._source.name
        start = self._cursor.peek(32)
        if not start.startswith(b"GGUF"):
            raise FitroomError("not_gguf", f"{name} is not a GGUF file{_guess_kind(start)}.")
        _, version = self._cursor.unpack("<4sI")
        if version not in (2, 3):
            kind = "big-endian" if version and not version & 0xFFFF else f"version {version}"
            message = f"{name} is a {kind} GGUF file. Fitroom reads little-endian versions 2 and 3."
            raise FitroomError("unsupported_gguf", message)

    def _name(self) -> str:
        (length,) = self._cursor.unpack("<Q")
        self._limit(length, MAX_NAME_BYTES, "bytes in one name")
        if not length:
            raise self._damaged("a setting or a tensor has no name")
        return self._cursor.take(length).decode(errors="replace")

    def _value(self, key: str) -> Any:
        (kind,) = self._cursor.unpack("<I")
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._cursor.unpack(f"<{self._number_code(key, kind)}")[0]
        kind, count = self._cursor.unpack("<IQ")
        if count > MAX_KEPT_ITEMS:
            if kind == _STRING:
                self._skip_strings(key, count)
            else:
                self._cursor.skip(count * struct.calcsize(self._number_code(key, kind)))
            return Skipped(count)
        self._keep(count * _ITEM_COST_BYTES)
        if kind == _STRING:
            return tuple(self._string() for _ in range(count))
        return self._cursor.unpack(f"<{count}{self._number_code(key, kind)}")

    def _number_code(self, key: str, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"the setting {key!r} is of a type that no engine reads")
        return _NUMBERS[kind]

    def _string(self) -> str | Skipped:
        (length,) = self._cursor.unpack("<Q")
        if length > MAX_KEPT_STRING_BYTES:
            self._cursor.skip(length)
            return Skipped(length)
        self._keep(length)
        return self._cursor.take(length).decode(errors="replace")

    def _skip_strings(self, key: str, count: int) -> None:
        self._strings += count
        self._limit(self._strings, MAX_STRINGS, "strings")
        cursor = self._cursor
        label = f"{key}[{count}]"
        start = cursor.offset
        known = self._landmarks.get(label)
        if known:
            cursor.offset = start + max(known.size_bytes - _TAIL_BYTES, 0)
            if cursor.peek(_TAIL_BYTES) == known.tail:
                self.jumped = True
                cursor.skip(_TAIL_BYTES)
                return
            cursor.offset = start
        cursor.skip_strings(count)
        cursor.offset -= _TAIL_BYTES
        tail = cursor.take(_TAIL_BYTES)
        self.learnt[label] = Landmark(cursor.offset - start, tail)

    def _tensor_row(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._name()
        (rank,) = self._cursor.unpack("<I")
        self._limit(rank, 4, "dimensions in one tensor")
        *dims, kind, offset = self._cursor.unpack(f"<{rank}QIQ")
        self._limit(max(dims, default=0), 1 << 32, "rows in one tensor")
        return name, tuple(dims), kind, offset

    def _sized(
        self, rows: list[tuple[str, tuple[int, ...], int, int]], data_offset: int
    ) -> tuple[Tensor, ...]:
        starts = sorted(row[3] for row in rows)
        tensors = []
        forked = False
        for name, dims, number, offset in rows:
            following = bisect.bisect_right(starts, offset)
            end = starts[following] if following < len(starts) else None
            last = (self._source.size_bytes or 0) - data_offset
            room_bytes = max((last if end is None else end) - offset, 1)
            kind = BY_NUMBER.get(number)
            if kind and number in SHARED_WITH_A_FORK and (end is not None or forked):
                forked = forked or kind.size_bytes(dims) > room_bytes
                if forked:
                    kind = None
            # A type that Fitroom does not know takes the room that the file leaves for it.
            size_bytes = kind.size_bytes(dims) if kind else room_bytes
            if end is not None and size_bytes > room_bytes:
                raise self._damaged(f"the tensor {name!r} runs into the next one")
            self._limit(offset + size_bytes, 1 << 44, "bytes of weights")
            tensors.append(Tensor(name, dims, kind.name if kind else f"type {number}", size_bytes))
        return tuple(tensors)

    def _keep(self, size_bytes: int) -> None:
        self._kept_bytes += size_bytes
        self._limit(self._kept_bytes, MAX_KEPT_BYTES, "bytes of settings")

    def _limit(self, count: int, limit: int, of_what: str) -> None:
        if count > limit:
            raise self._damaged(f"it claims {count:,} {of_what}, and the limit is {limit:,}")

    def _damaged(self, cause: str) -> FitroomError:
        return damaged(self._source.name, cause)


def _guess_kind(start: bytes) -> str:
    """Return a hint that names what often arrives in place of a model, or "" if it is unknown."""
    if not start:
        return ": it is empty"
    if start.startswith(b"version https://git-lfs"):
        return ": it is a Git LFS pointer, which stands for one"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return ": it is a web page"
    if start[8:10] == b'{"':
        return ": it is in the safetensors format"
    return ""
