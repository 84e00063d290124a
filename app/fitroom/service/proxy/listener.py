"""Runs the gateway on a thread of its own."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import aiohttp
from aiohttp import web

from fitroom.core.server import RequestRecord
from fitroom.service.proxy.access import Access
from fitroom.service.proxy.interface import MAX_REQUESTS, Models
from fitroom.service.proxy.routes import Routes

_WORKERS = 16
# aiohttp logs a malformed request with its bytes, which may hold a key or a prompt.
_silent = logging.Logger(__name__, logging.CRITICAL)


class Gateway:
    def __init__(
        self,
        host: str,
        port: int,
        models: Models,
        access: Access,
        on_record: Callable[[RequestRecord], object],
    ) -> None:
        """Returns once it listens, or raises OSError. `access` may be replaced at any time."""
        self.host = host
        self.port = port
        self.access = access
        self._models = models
        self._on_record = on_record
        self._closing: Future[None] = Future()
        listening: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(listening,), name="fitroom-gateway", daemon=True
        )
        self._thread.start()
        listening.result()

    def close(self) -> None:
        """Drops every connection, which also stops the engines' work on them."""
        self._closing.set_result(None)
        self._thread.join()

    def _run(self, listening: "Future[None]") -> None:
        loop = asyncio.new_event_loop()
        workers = ThreadPoolExecutor(_WORKERS, "fitroom-gateway")
        loop.set_default_executor(workers)
        try:
            loop.run_until_complete(self._serve(listening))
        except Exception as error:
            if listening.done():
                raise
            listening.set_exception(error)
        finally:
            loop.close()  # without waiting for the workers: one may be what is closing us

    async def _serve(self, listening: "Future[None]") -> None:
        # An engine gives each open connection a thread, and sees a closed one as a cancel.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
        ) as session:
            routes = Routes(self._models, lambda: self.access, session, self._on_record)
            app = web.Application()
            app.router.add_route("*", "/{path:.*}", routes.handle)
            app.on_response_prepare.append(routes.allow_origin)
            runner = web.AppRunner(
                app,
                access_log=None,
                logger=_silent,
                handler_cancellation=True,
                shutdown_timeout=0.05,
            )
            await runner.setup()
            try:
                await web.TCPSite(runner, self.host, self.port, backlog=2 * MAX_REQUESTS).start()
                listening.set_result(None)
                await asyncio.wrap_future(self._closing)
            finally:
                await runner.cleanup()
