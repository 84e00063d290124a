"""Reads forwards through a local or remote file, with few and small reads."""

import struct
from typing import Any, Protocol

from fitroom.core import units
from fitroom.core.errors import FitroomError, Fix

MAX_HEADER_BYTES = 128_000_000  # real ones take up to 16 MB
_FIRST_PIECE_BYTES = 64 * 1024
_LARGEST_PIECE_BYTES = 1024 * 1024
_LENGTH = struct.Struct("<Q")


class ByteSource(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size_bytes(self) -> int | None:
        """The size of the whole file. A server may give it only with its first response."""

    def read(self, offset: int, length: int) -> bytes:
        """Return fewer than `length` bytes only at the end of the file."""


def damaged(name: str, cause: str) -> FitroomError:
    return FitroomError("bad_gguf", f"{name} is damaged: {cause}.", Fix.DOWNLOAD_AGAIN)


def truncated(name: str, cause: str) -> FitroomError:
    return FitroomError("truncated_gguf", f"{name} is incomplete: {cause}.", Fix.DOWNLOAD_AGAIN)


class Cursor:
    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.offset = 0
        self._piece = b""
        self._piece_offset = 0
        self._next_piece_bytes = _FIRST_PIECE_BYTES

    def peek(self, length: int) -> bytes:
        """Return the next bytes without advancing, or as many of them as the file has."""
        start = self.offset - self._piece_offset
        if start < 0 or start + length > len(self._piece):
            self._fetch(length)
            start = 0
        return self._piece[start : start + length]

    def take(self, length: int) -> bytes:
        """Return exactly `length` bytes and advance past them."""
        self._check_end(self.offset + length)
        taken = self.peek(length)
        if len(taken) < length:
            raise self._cut_short()
        self.offset += length
        return taken

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def skip(self, length: int) -> None:
        self._check_end(self.offset + length)
        self.offset += length

    def skip_strings(self, count: int) -> None:
        """Skip strings without building them, since a vocabulary can have half a million."""
        length_at = _LENGTH.unpack_from
        while count:
            self.skip(self.unpack("<Q")[0])
            count -= 1
            piece = self._piece
            at = self.offset - self._piece_offset
            last = len(piece) - _LENGTH.size
            while count and at <= last:
                at += 8 + length_at(piece, at)[0]
                count -= 1
            self.skip(self._piece_offset + at - self.offset)

    def _fetch(self, length: int) -> None:
        start = self.offset - self._piece_offset
        kept = self._piece[start:] if start >= 0 else b""
        # Pieces grow while reading goes straight on, and start small again after a jump.
        if not 0 <= start <= len(self._piece) + _FIRST_PIECE_BYTES:
            self._next_piece_bytes = _FIRST_PIECE_BYTES
        wanted = max(length - len(kept), self._next_piece_bytes)
        self._next_piece_bytes = min(2 * self._next_piece_bytes, _LARGEST_PIECE_BYTES)
        self._piece = kept + self.source.read(self.offset + len(kept), wanted)
        self._piece_offset = self.offset

    def _check_end(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            limit = units.file_size(MAX_HEADER_BYTES)
            raise damaged(self.source.name, f"its header claims to be larger than {limit}")
        if self.source.size_bytes is not None and end > self.source.size_bytes:
            raise self._cut_short()

    def _cut_short(self) -> FitroomError:
        return truncated(self.source.name, "it ends inside its header")
