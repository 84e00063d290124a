"""A request's body, kept so that it can be sent again. A large one waits on disk, unnamed."""

import asyncio
import mmap
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.service.proxy.interface import MAX_BODY_BYTES
from fitroom.service.proxy.repairs import Json, is_late_instruction

T = TypeVar("T")
_IN_MEMORY_BYTES = 512 * 1024
_CHUNK_BYTES = 256 * 1024
_SILENCE_S = 60
_NULL = msgspec.Raw(b"null")


class _Fields(msgspec.Struct):
    """Raw fields are not copied, so an image of any size costs no memory here."""

    model: Any = None
    messages: msgspec.Raw = _NULL
    input: msgspec.Raw = _NULL
    system: msgspec.Raw = _NULL
    instructions: msgspec.Raw = _NULL


class _Message(msgspec.Struct):
    role: str = ""


@dataclass(frozen=True)
class Outline:
    model: str = ""
    has_late_instruction: bool = False


class Body:
    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115

    async def receive(self, request: web.Request) -> None:
        _check_size(request.content_length or 0)
        while True:
            try:
                async with asyncio.timeout(_SILENCE_S):
                    chunk = await request.content.readany()
            except (TimeoutError, web.RequestPayloadError):
                raise FitroomError("bad_request", "The request's body did not arrive.") from None
            if not chunk:
                return
            self.size += len(chunk)
            _check_size(self.size)
            self._file.write(chunk)

    async def outline(self) -> Outline:
        """Empty for what is not a JSON object: the engine is the judge of that."""
        return await self._off_the_loop(self._outline)

    async def change(self, repair: Callable[[Json], bool]) -> bool:
        """`repair` changes the decoded body in place, and says whether it did."""
        return await self._off_the_loop(lambda: self._change(repair))

    def payload(self) -> bytes | AsyncIterator[bytes]:
        self._file.seek(0)
        return self._file.read() if self.size <= _IN_MEMORY_BYTES else self._chunks()

    def close(self) -> None:
        self._file.close()

    async def _chunks(self) -> AsyncIterator[bytes]:
        while chunk := self._file.read(_CHUNK_BYTES):
            yield chunk

    async def _off_the_loop(self, work: Callable[[], T]) -> T:
        try:
            return work() if self.size <= _IN_MEMORY_BYTES else await asyncio.to_thread(work)
        except RecursionError:
            raise FitroomError("bad_request", "The request is nested too deeply.") from None

    def _outline(self) -> Outline:
        self._file.seek(0)
        if self.size <= _IN_MEMORY_BYTES:
            return _outline_of(self._file.read())
        return _outline_of(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))

    def _change(self, repair: Callable[[Json], bool]) -> bool:
        self._file.seek(0)
        try:
            decoded = msgspec.json.decode(self._file.read(), type=dict[str, Any])
            if not repair(decoded):
                return False
        except (ValueError, TypeError, AttributeError, LookupError):  # it is not what it should be
            return False
        self._file.seek(0)
        self.size = self._file.write(msgspec.json.encode(decoded))
        self._file.truncate()
        return True


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limit = units.file_size(MAX_BODY_BYTES)
        raise FitroomError("too_large", f"The request is larger than the limit of {limit}.")


def _outline_of(content: bytes | mmap.mmap) -> Outline:
    try:
        fields = msgspec.json.decode(content, type=_Fields)
    except ValueError:
        return Outline()
    is_late = False
    has_prompt = (fields.system, fields.instructions) != (_NULL, _NULL)
    with suppress(ValueError):
        history = fields.input if fields.messages == _NULL else fields.messages
        turns = enumerate(msgspec.json.decode(history, type=list[_Message]))
        is_late = any(is_late_instruction(turn.role, place, has_prompt) for place, turn in turns)
    return Outline(fields.model[:1000] if isinstance(fields.model, str) else "", is_late)
