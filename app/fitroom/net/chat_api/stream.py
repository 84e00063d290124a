"""Streams an answer from any server that speaks OpenAI's chat protocol."""

import secrets
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import msgspec

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.measurement import Timings
from fitroom.core.server import Endpoint
from fitroom.core.task import Progress
from fitroom.net.chat_api.refusals import refusal
from fitroom.net.chat_api.request import ChatRequest, Json, ToolCall, request_body
from fitroom.net.chat_api.thinking import TagSplitter

if TYPE_CHECKING:
    import requests

__all__ = ["ChatRequest", "Delta", "Written", "posted", "stream_chat"]

CONNECT_TIMEOUT_S = 10
SILENCE_TIMEOUT_S = 600  # a server without progress reports says nothing while it reads a prompt
MAX_LINE_BYTES = 16_000_000
MAX_CALLS_AT_ONCE = 32
_MAX_ERROR_BYTES = 65_536


@dataclass(frozen=True, slots=True)
class Delta:
    """One piece of a streamed answer."""

    content: str = ""
    reasoning: str = ""
    timings: Timings = Timings()  # noqa: RUF009  (frozen) the whole answer's, so far
    progress: Progress | None = None  # while the prompt is read
    finish_reason: str | None = None  # only on the last: stop, length or the server's own word
    was_thinking: bool = False  # a lone closing tag showed that all earlier content was thinking
    calls: tuple[ToolCall, ...] = ()  # only on the last


@dataclass
class Written:
    """The answer so far, accumulated from its deltas."""

    content: str = ""
    reasoning: str = ""
    timings: Timings = Timings()  # noqa: RUF009
    finish_reason: str | None = None
    calls: tuple[ToolCall, ...] = ()

    def add(self, delta: Delta) -> None:
        if delta.was_thinking:
            self.reasoning += self.content
            self.content = ""
        self.content += delta.content
        self.reasoning += delta.reasoning
        self.timings = delta.timings
        self.finish_reason = delta.finish_reason
        self.calls = delta.calls


# Decoding straight into these skips every other field, which keeps the cost of a token small.
class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _CallPiece(msgspec.Struct):
    index: int = 0
    id: str | None = None
    function: _Function | None = None


class _Text(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallPiece] | None = None


class _Choice(msgspec.Struct):
    delta: _Text | None = None
    finish_reason: str | None = None


class _ServerTimings(msgspec.Struct):
    cache_n: int = 0
    prompt_n: int = 0
    prompt_per_second: float | None = None
    predicted_n: int = 0
    predicted_per_second: float | None = None
    draft_n: int = 0
    draft_n_accepted: int = 0


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _PromptProgress(msgspec.Struct):
    total: int = 0
    cache: int = 0
    processed: int = 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    timings: _ServerTimings | None = None
    usage: _Usage | None = None
    prompt_progress: _PromptProgress | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk, strict=False).decode


class _Stopwatch:
    """Times an answer, with the server's own figures where it gives them and ours otherwise."""

    def __init__(self) -> None:
        self._asked_at = time.perf_counter()
        self._first_at: float | None = None
        self._last_at = 0.0
        self._tokens = 0
        self._prompt_tokens: int | None = None
        self._server: _ServerTimings | None = None

    def read(self, chunk: _Chunk, has_text: bool) -> Timings:
        if has_text:
            self._last_at = time.perf_counter()
            self._first_at = self._first_at or self._last_at
            self._tokens += 1
        if chunk.usage is not None:
            self._tokens = chunk.usage.completion_tokens or self._tokens
            self._prompt_tokens = chunk.usage.prompt_tokens
        server = chunk.timings or self._server
        self._server = server
        ttft_ms = None if self._first_at is None else (self._first_at - self._asked_at) * 1000
        if server is not None and server.predicted_n > 0:
            return Timings(
                tokens=server.predicted_n,
                prompt_tokens=server.cache_n + server.prompt_n,
                cached_tokens=server.cache_n,
                # The first token comes with the prompt, so on its own it took no time.
                decode_tps=server.predicted_per_second if server.predicted_n > 1 else None,
                prefill_tps=server.prompt_per_second,
                ttft_ms=ttft_ms,
                draft_tokens=server.draft_n,
                draft_accepted=server.draft_n_accepted,
            )
        seconds = self._last_at - (self._first_at or self._last_at)
        decode_tps = (self._tokens - 1) / seconds if seconds > 0 else None
        return Timings(self._tokens, self._prompt_tokens, decode_tps=decode_tps, ttft_ms=ttft_ms)


class _CallAssembler:
    """Puts tool calls together from their streamed pieces.

    Some servers give every call the index 0, so a new id also starts a new call.
    """

    def __init__(self) -> None:
        self.calls: list[ToolCall] = []
        self._places: dict[int, int] = {}

    def add(self, piece: _CallPiece) -> None:
        at = self._places.get(piece.index)
        function = piece.function or _Function()
        if at is None or (piece.id and function.name and piece.id != self.calls[at].id):
            if len(self.calls) == MAX_CALLS_AT_ONCE:
                message = f"The model asked for more than {MAX_CALLS_AT_ONCE} tool calls at once."
                raise FitroomError("too_many_calls", message, Fix.RETRY)
            at = len(self.calls)
            self._places[piece.index] = at
            self.calls.append(ToolCall(piece.id or secrets.token_hex(5)[:9], "", ""))
        call = self.calls[at]
        arguments = call.arguments + (function.arguments or "")
        self.calls[at] = replace(call, name=function.name or call.name, arguments=arguments)


def stream_chat(
    endpoint: Endpoint, request: ChatRequest, cancel: Cancel
) -> Generator[Delta, None, None]:
    """Yield the answer as it is written. The last delta has the finish reason and final figures.

    Cancelling, or closing the generator, drops the connection, which stops the engine.
    """
    body = request_body(endpoint, request)
    clock = _Stopwatch()
    tags = TagSplitter()
    finish_reason = None
    timings = Timings()
    asked = _CallAssembler()
    with posted(endpoint, "/chat/completions", body, cancel, api=True) as response:
        for chunk in _chunks(endpoint, response):
            if chunk is None:
                finish_reason = finish_reason or "stop"
                break
            choice = chunk.choices[0] if chunk.choices else _Choice()
            text = choice.delta or _Text()
            finish_reason = choice.finish_reason or finish_reason
            reasoning = text.reasoning_content or text.reasoning or ""
            if reasoning:
                tags.leave_tags_alone()
            timings = clock.read(chunk, bool(text.content or reasoning or text.tool_calls))
            for piece in text.tool_calls or ():
                asked.add(piece)
            if text.content or reasoning:
                content, tagged, was_thinking = tags.feed(text.content or "")
                yield Delta(content, reasoning + tagged, timings, was_thinking=was_thinking)
            elif text.tool_calls:
                yield Delta(timings=timings, progress=Progress("Writing a tool call"))
            elif chunk.prompt_progress is not None:
                read = chunk.prompt_progress
                done = read.processed - read.cache
                total = read.total - read.cache
                yield Delta(timings=timings, progress=Progress("Reading the prompt", done, total))
    # An answer that was cut off may end in half a call, so none of its calls is passed on.
    calls = () if finish_reason in (None, "length") else tuple(asked.calls)
    yield Delta(*tags.finish(), timings, finish_reason=finish_reason, calls=calls)
    if finish_reason is None:
        raise _cut_short()


@contextmanager
def posted(
    endpoint: Endpoint, route: str, body: Json | None, cancel: Cancel, api: bool = False
) -> Iterator["requests.Response"]:
    """Send a POST, or a GET if there is no body, and yield the unread response.

    Any network failure, while sending or while the response is read, becomes a FitroomError.
    `route` is relative to the server's root or, with `api`, to the root of its OpenAI protocol.
    """
    import requests
    import urllib3

    from fitroom.net.http import is_loopback, session

    headers = {"Content-Type": "application/json"}
    if endpoint.api_key:
        headers["Authorization"] = f"Bearer {endpoint.api_key}"
    connected = False
    try:
        with (
            session(cancel, direct=is_loopback(endpoint.url)) as client,
            client.request(
                "GET" if body is None else "POST",
                (endpoint.api_url if api else endpoint.url).rstrip("/") + route,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=(CONNECT_TIMEOUT_S, SILENCE_TIMEOUT_S),
                stream=True,
                allow_redirects=False,  # the conversation goes only where the user was told
            ) as response,
        ):
            connected = True
            if response.status_code != 200:
                said = next(response.iter_content(_MAX_ERROR_BYTES), b"")
                raise refusal(endpoint, response.status_code, _error_in(said))
            yield response
    except (requests.ReadTimeout, urllib3.exceptions.ReadTimeoutError) as error:
        message = f"The server said nothing for {SILENCE_TIMEOUT_S:g} seconds."
        raise FitroomError("timeout", message, Fix.RETRY) from error
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        if connected:
            raise _cut_short() from error
        secure = isinstance(error, requests.exceptions.SSLError)
        cause = "its certificate was not accepted" if secure else "it does not answer"
        message = f"Cannot reach the server at {endpoint.url}: {cause}."
        raise FitroomError("unreachable", message, Fix.RETRY) from error


def _chunks(endpoint: Endpoint, response: "requests.Response") -> Iterator[_Chunk | None]:
    """Yield each event of the stream, and None for the closing [DONE]."""
    if response.headers.get("Content-Type", "").startswith(("text/html", "application/json")):
        raise _not_a_stream(endpoint)
    arrivals = iter(lambda: response.raw.read1(65_536, decode_content=True), b"")
    for line in _lines(endpoint, arrivals):
        name, _, value = line.partition(b":")
        if name == b"error":  # how older llama.cpp builds report one mid-stream
            raise refusal(endpoint, 200, _error_in(value))
        value = value.strip()
        if name != b"data" or not value:
            continue
        try:
            chunk = None if value == b"[DONE]" else _decode_chunk(value)
        except (ValueError, RecursionError) as error:
            raise _not_a_stream(endpoint) from error
        if chunk is not None and chunk.error:
            raise refusal(endpoint, 200, chunk.error)
        yield chunk


def _lines(endpoint: Endpoint, arrivals: Iterable[bytes]) -> Iterator[bytes]:
    unfinished = b""
    for arrival in arrivals:
        *lines, unfinished = (unfinished + arrival).split(b"\n")
        yield from lines
        if len(unfinished) > MAX_LINE_BYTES:
            raise _not_a_stream(endpoint)
    if unfinished.endswith(b"[DONE]"):  # any other line without its end was cut
        yield unfinished


def _error_in(body: bytes) -> Any:
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")
    if isinstance(value, dict):
        return value.get("error") or value
    return value


def _cut_short() -> FitroomError:
    message = "The connection to the server ended before the answer did."
    return FitroomError("stream_cut", message, Fix.RETRY)


def _not_a_stream(endpoint: Endpoint) -> FitroomError:
    message = f"The server at {endpoint.url} did not stream in OpenAI's chat protocol."
    return FitroomError("bad_response", message)
