"""How the SDK reaches a server, with a limit on what the server may send.

The SDK's own stdio transport reads without limit, and its child outlives a parent that is killed.
"""

import asyncio
import subprocess
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

import anyio
import httpx2
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from fitroom.chat.tools.servers import ToolServer
from fitroom.core import units
from fitroom.net.http import is_loopback
from fitroom.process.guardian import Guardian
from fitroom.process.programs import child_options, on_path

MAX_REPLY_BYTES = 16_000_000
_MIN_LINE_BYTES = 1000  # each line counts as at least this, so a flood of short ones is stopped too
_STDERR_TAIL_BYTES = 65_536  # far more than is shown, so that no key in that part is cut
_GRACE_S = 0.5


class Traffic:
    """Counts the bytes that a server has sent since the last request to it."""

    def __init__(self, fail: Callable[[str], object]) -> None:
        self.fail = fail
        self.bytes = 0
        self.stderr_tail = b""

    def allows(self, data: bytes) -> bool:
        """Count `data`, and return whether it is within the limit. If not, end the connection."""
        self.bytes += max(len(data), _MIN_LINE_BYTES)
        if self.bytes > MAX_REPLY_BYTES:
            self.fail(f"sent too much (the limit is {units.file_size(MAX_REPLY_BYTES)})")
        return self.bytes <= MAX_REPLY_BYTES


@asynccontextmanager
async def over_stdio(server: ToolServer, traffic: Traffic) -> AsyncIterator[Any]:
    """Start the server's program, and yield the SDK's streams for reading and writing."""
    loop = asyncio.get_running_loop()
    incoming_writer, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](0)
    outgoing, outgoing_reader = anyio.create_memory_object_stream[SessionMessage](0)

    def read_errors(pipe: IO[bytes]) -> None:
        with pipe:
            while (line := pipe.readline(65_536)) and traffic.allows(line):
                traffic.stderr_tail = (traffic.stderr_tail + line)[-_STDERR_TAIL_BYTES:]

    def read(pipe: IO[bytes], errors: threading.Thread) -> None:
        gone = (RuntimeError, CancelledError, anyio.BrokenResourceError, anyio.ClosedResourceError)
        with pipe, suppress(*gone):
            while (line := pipe.readline(MAX_REPLY_BYTES + 1)) and traffic.allows(line):
                with suppress(ValueError):  # many servers print a greeting there
                    message = jsonrpc_message_adapter.validate_json(line.decode(errors="replace"))
                    sending = incoming_writer.send(SessionMessage(message))
                    asyncio.run_coroutine_threadsafe(sending, loop).result()
        errors.join(_GRACE_S)
        traffic.fail("has stopped")

    def write(pipe: IO[bytes], line: str) -> None:
        with suppress(OSError, ValueError):  # the reading thread reports that the server stopped
            pipe.write(line.encode() + b"\n")
            pipe.flush()

    async def send_all(pipe: IO[bytes]) -> None:
        async for each in outgoing_reader:
            line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
            await anyio.to_thread.run_sync(write, pipe, line, abandon_on_cancel=True)

    guardian = Guardian()
    try:
        process = _spawn(guardian, server)
    except BaseException:
        guardian.close()
        raise
    assert process.stdin and process.stdout and process.stderr
    sender = asyncio.create_task(send_all(process.stdin))
    try:
        errors = _thread(read_errors, process.stderr)
        _thread(read, process.stdout, errors)
        with incoming_writer, incoming, outgoing, outgoing_reader:
            yield incoming, outgoing
    finally:
        sender.cancel()
        guardian.ask_to_stop()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        guardian.close()
        process.kill()  # in case it left its group
        process.wait()
        with suppress(OSError):
            process.stdin.close()


def _spawn(guardian: Guardian, server: ToolServer) -> "subprocess.Popen[bytes]":
    # On Windows, `npx` is npx.cmd, which only a search of the PATH finds.
    program = str(on_path(server.command) or Path(server.command).expanduser())
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = get_default_environment() | server.variables  # the user's other keys are not passed on
    options = child_options() | pipes | {"env": env, "cwd": server.cwd}
    return guardian.spawn([program, *server.args], options)


def _thread(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name="fitroom-tool-pipe", daemon=True)
    thread.start()
    return thread


class _LimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: Any, traffic: Traffic) -> None:
        self._stream = stream
        self._traffic = traffic

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            if not self._traffic.allows(chunk):
                return
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def over_http(server: ToolServer, traffic: Traffic) -> AsyncIterator[Any]:
    """Connect over SSE or streamable HTTP, and yield the SDK's streams."""

    async def watch(response: httpx2.Response) -> None:
        response.stream = _LimitedStream(response.stream, traffic)
        if response.status_code in (401, 403):
            traffic.fail(f"refused the key in its headers (status {response.status_code})")

    def client(*_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers={**server.headers, "Accept-Encoding": "identity"},  # so that bytes are counted
            timeout=httpx2.Timeout(30, read=None),
            trust_env=not is_loopback(server.url),
            event_hooks={"response": [watch]},
        )

    if server.type.lower() == "sse" or (not server.type and server.url.endswith("/sse")):
        async with sse_client(server.url, httpx_client_factory=client) as streams:
            yield streams
    else:
        async with (
            client() as http,
            streamable_http_client(server.url, http_client=http) as streams,
        ):
            yield streams
