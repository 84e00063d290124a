"""A request's body, kept so that it can be sent again. A large one waits on disk, unnamed."""

import asyncio
import codecs
import mmap
import re
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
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
_MAX_OPTION_BYTES = 4096
_NULL = msgspec.Raw(b"null")
_STARTS_AS_JSON = re.compile(rb"\s*\{")
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]{0,1000})')
_OPENS_LIST = ord("[")
_NUMBERS = re.compile(rb"\[[\s\[]*\d")


class _Part(msgspec.Struct, gc=False):
    """A message, an item or a block, in any dialect.

    Raw fields are not copied, so an image of any size costs no memory here.
    """

    type: str | None = None
    role: str | None = None
    content: msgspec.Raw = _NULL
    source: msgspec.Raw = _NULL
    is_error: bool | None = None
    namespace: str | None = None
    id: str | None = None
    call_id: str | None = None
    tool_call_id: str | None = None
    tool_use_id: str | None = None
    tool_calls: "list[_Part] | None" = None


_PARTS = msgspec.json.Decoder(list[_Part])


@dataclass(frozen=True)
class Outline:
    """What the proxy knows of a body without decoding its text and images."""

    model: str = ""
    options: Json = field(default_factory=dict)  # Each field, with True for a long value.
    tool_kinds: frozenset[str] = frozenset()
    content_kinds: frozenset[str] = frozenset()  # The types of the history's items and blocks.
    has_token_numbers: bool = False
    has_output_format: bool = False  # Anthropic's way to ask for JSON of a schema.
    has_late_instruction: bool = False
    has_stray_result: bool = False  # A tool's result does not stand in order after its call.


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

    async def outline(self, must_be_json: bool) -> Outline:
        """A body that cannot be read is refused, since it may name another model."""
        return await self._off_the_loop(lambda: self._outline(must_be_json))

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

    def _outline(self, must_be_json: bool) -> Outline:
        self._file.seek(0)
        if self._file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
            self._replace(self._file.read())
        self._file.seek(0)
        content: bytes | mmap.mmap
        if self.size <= _IN_MEMORY_BYTES:
            content = self._file.read()
        else:
            content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        if must_be_json or _STARTS_AS_JSON.match(content):
            return _outline_of(content)
        in_form = _FORM_MODEL.search(content)
        return Outline(in_form[1].decode(errors="replace") if in_form else "")

    def _change(self, repair: Callable[[Json], bool]) -> bool:
        self._file.seek(0)
        try:
            decoded = msgspec.json.decode(self._file.read(), type=dict[str, Any])
            if not repair(decoded):
                return False
        except (ValueError, TypeError, AttributeError, LookupError):  # it is not what it should be
            return False
        self._replace(msgspec.json.encode(decoded))
        return True

    def _replace(self, content: bytes) -> None:
        self._file.seek(0)
        self.size = self._file.write(content)
        self._file.truncate()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limit = units.file_size(MAX_BODY_BYTES)
        raise FitroomError("too_large", f"The request is larger than the limit of {limit}.")


def _outline_of(content: bytes | mmap.mmap) -> Outline:
    try:
        fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        options = {
            name: msgspec.json.decode(raw) if len(raw) <= _MAX_OPTION_BYTES else True
            for name, raw in fields.items()
        }
    except ValueError as error:
        message = f"The request's body must be a JSON object in UTF-8: {error}."
        raise FitroomError("bad_request", message) from None
    model = options.get("model")
    if not (model is None or isinstance(model, str)):
        raise FitroomError("bad_request", "`model` must be a model's name, as /v1/models lists.")
    history = _parts(fields.get("messages", fields.get("input", _NULL)))
    contents = [_parts(turn.content) for turn in history]
    has_prompt = any(options.get(name) is not None for name in ("system", "instructions"))
    texts = (fields.get(name, _NULL) for name in ("input", "prompt"))
    kinds = _kinds_of_turns(history, "input" in fields) | _kinds_of_blocks(contents)
    places = enumerate(turn.role for turn in history)
    return Outline(
        model=model or "",
        options=options,
        tool_kinds=frozenset(tool.type or "" for tool in _parts(fields.get("tools", _NULL))),
        content_kinds=frozenset(kinds),
        has_token_numbers=any(_NUMBERS.match(memoryview(text)) for text in texts),
        has_output_format=_has_format(fields.get("output_config", _NULL)),
        has_late_instruction=any(is_late_instruction(role, n, has_prompt) for n, role in places),
        has_stray_result=_has_stray_result(history, contents),
    )


def _has_format(output_config: msgspec.Raw) -> bool:
    with suppress(ValueError):
        parts = msgspec.json.decode(output_config, type=dict[str, msgspec.Raw] | None) or {}
        return bool(parts.get("format", _NULL) != _NULL)
    return False


def _parts(raw: msgspec.Raw) -> list[_Part]:
    """Return none for what is not a list of objects. The engine is the judge of that."""
    if memoryview(raw)[0] != _OPENS_LIST:
        return []
    try:
        return _PARTS.decode(raw)
    except ValueError:
        return []


def _kinds_of_turns(history: list[_Part], need_types: bool) -> set[str]:
    kinds = {turn.type for turn in history if turn.type}
    if any(turn.namespace for turn in history):
        kinds.add("call in a namespace")
    if need_types and any(not turn.type and turn.role in ("assistant", None) for turn in history):
        kinds.add("item without a type")
    return kinds


def _kinds_of_blocks(contents: list[list[_Part]]) -> set[str]:
    blocks = [block for content in contents for block in content]
    kinds = {block.type or "" for block in blocks}
    if any(block.is_error for block in blocks):
        kinds.add("failed tool")
    for block in blocks if "image" in kinds else ():
        with suppress(ValueError):
            if msgspec.json.decode(block.source, type=_Part).type == "file":
                kinds.add("stored image")
    inner = [_parts(block.content) for block in blocks if block.type == "tool_result"]
    return kinds | _kinds_of_blocks(inner) if inner else kinds


def _has_stray_result(history: list[_Part], contents: list[list[_Part]]) -> bool:
    """Templates match results to calls by their order, and some drop a result that has no call."""
    awaited: list[str | None] = []
    for turn, blocks in zip(history, contents, strict=True):
        if turn.role == "assistant":
            calls = turn.tool_calls or [block for block in blocks if block.type == "tool_use"]
            awaited = [call.id for call in calls]
        elif turn.call_id and not (turn.type or "").endswith("_output"):
            awaited.append(turn.call_id)
        else:
            own = turn.call_id or turn.tool_call_id
            results = [own] if own else [each.tool_use_id for each in blocks if each.tool_use_id]
            for call_id in results:
                if not awaited or awaited.pop(0) not in (call_id, None):
                    return True
            if not results and turn.role not in (None, "tool"):
                awaited = []
    return False
