"""One running MCP server.

The SDK is asynchronous, so each connection runs an event loop on its own thread, and its callers
block.
"""

import asyncio
import logging
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from mcp import Client, MCPError, types

from fitroom import __version__
from fitroom.chat.tools.servers import ToolServer
from fitroom.chat.tools.transports import Traffic, over_http, over_stdio
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix

T = TypeVar("T")
START_TIMEOUT_S = 120  # npx and uvx download the server first
CALL_TIMEOUT_S = 120
MAX_TOOLS = 500
_POLL_S = 0.05
_CLOSE_S = 3
_STDERR_CHARS = 600
_CAUSE_CHARS = 300

for _name in ("mcp", "httpx2"):  # they log addresses and messages, which may hold keys
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class Connection:
    def __init__(self, server: ToolServer) -> None:
        self._server = server.with_variables_filled()
        self.mask = server.mask
        self._traffic = Traffic(self._end)
        self._ended: Future[str] = Future()  # its result is the reason
        self._ready: Future[tuple[Client, list[types.Tool]]] = Future()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="fitroom-tools", daemon=True)
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    def tools(self, cancel: Cancel) -> list[types.Tool]:
        """Wait for the server to start, and return its tools, which are not yet masked."""
        _, tools = self._result(self._ready, START_TIMEOUT_S, cancel)
        return tools

    def call(self, name: str, arguments: dict[str, Any], cancel: Cancel) -> str:
        """Call a tool and return the text of its result. Raise FitroomError if it fails."""
        client, _ = self._result(self._ready, START_TIMEOUT_S, cancel)
        self._traffic.bytes = 0
        try:
            # The only sure way to stop a tool is to stop its server.
            with cancel.calling(lambda: self._end("was stopped")):
                calling = client.call_tool(name, arguments)
                future = asyncio.run_coroutine_threadsafe(calling, self._loop)
                result = self._result(future, CALL_TIMEOUT_S, cancel)
        except FitroomError:
            raise
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED:
                self._end("has stopped")
                raise self._failure(self._ended.result()) from error
            raise self._failure(f"could not carry out the call: {self._cause(error)}") from error
        text = self.mask.text("\n".join(map(_text_of, result.content)))
        if not text and result.structured_content is not None:
            text = self.mask.text(msgspec.json.encode(result.structured_content).decode())
        if result.is_error:
            raise FitroomError("tool_failed", f"The tool failed: {text}")
        return text

    def close(self) -> None:
        self._end("was stopped")
        self._thread.join(_CLOSE_S)

    def _end(self, why: str) -> None:
        with suppress(InvalidStateError):
            self._ended.set_result(why)

    def _result(self, future: Future[T], timeout_s: float, cancel: Cancel) -> T:
        deadline = time.monotonic() + timeout_s
        both: list[Future[Any]] = [future, self._ended]
        while not wait(both, _POLL_S, FIRST_COMPLETED).done:
            cancel.check()
            if time.monotonic() > deadline:
                self._end(f"did not answer in {timeout_s:g} seconds, and was stopped")
        cancel.check()
        if self.has_ended and (not future.done() or future.cancelled() or future.exception()):
            raise self._failure(self._ended.result())
        return future.result()

    def _failure(self, why: str) -> FitroomError:
        # Text is masked before it is cut, because half a key would not be recognised.
        stderr = self.mask.text(self._traffic.stderr_tail.decode(errors="replace")).strip()
        message = f"The tool server “{self._server.name}” {self.mask.text(why).rstrip('.')}."
        return FitroomError("tool_server", message, Fix.RETRY, stderr[-_STDERR_CHARS:])

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return " ".join(self.mask.text(str(error)).split())[:_CAUSE_CHARS] or type(error).__name__

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_ended())

    async def _until_ended(self) -> None:
        serving = asyncio.create_task(self._serve())
        await asyncio.wrap_future(self._ended)
        serving.cancel()
        await asyncio.wait([serving], timeout=_CLOSE_S)

    async def _serve(self) -> None:
        connect = over_http if self._server.url else over_stdio
        transport = connect(self._server, self._traffic)
        about = types.Implementation(name="Fitroom", version=__version__)
        try:
            async with Client(transport, client_info=about) as client:
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor and len(tools) <= MAX_TOOLS:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
                if len(tools) > MAX_TOOLS:
                    raise ValueError(f"it has more than {MAX_TOOLS} tools")
                self._ready.set_result((client, tools))
                await asyncio.Event().wait()
        except FileNotFoundError as error:
            missing = error.filename or self._server.command
            self._end(f"cannot be started: {missing} was not found. Install it, or give its path")
        except Exception as error:
            what = "has stopped" if self._ready.done() else "cannot be used"
            self._end(f"{what}: {self._cause(error)}")


def _text_of(part: types.ContentBlock) -> str:
    if isinstance(part, types.ResourceLink):
        return f"{part.name}: {part.uri}"
    holder = part.resource if isinstance(part, types.EmbeddedResource) else part
    return str(getattr(holder, "text", f"[The tool's {part.type} is left out: only text is used.]"))
