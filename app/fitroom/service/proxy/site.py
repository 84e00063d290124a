"""Serves the proxy's routes on one port, on the service's event loop."""

import asyncio
import logging

import aiohttp
from aiohttp import web

from fitroom.net.ports import reached_at
from fitroom.service.proxy.interface import MAX_REQUESTS, Gate
from fitroom.service.proxy.routes import Routes

# aiohttp logs a malformed request with its bytes, which may hold a key or a prompt.
_silent = logging.Logger(__name__, logging.CRITICAL)


def engine_session() -> aiohttp.ClientSession:
    """Return the session through which requests go to the engines."""
    # An engine gives each open connection a thread, and takes a closed one as a cancel.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type", "User-Agent"),
    )


class Site:
    def __init__(self, gate: Gate, session: aiohttp.ClientSession) -> None:
        self.host = ""
        self.port = 0
        routes = Routes(gate, session)
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", routes.handle)
        app.on_response_prepare.append(routes.allow_origin)
        self._runner = web.AppRunner(
            app, access_log=None, logger=_silent, handler_cancellation=True, shutdown_timeout=0.05
        )
        self._listener: asyncio.Server | None = None

    async def listen(self, host: str, port: int) -> None:
        """Listen there in place of any earlier address, or raise OSError.

        Answers that are under way go on, but for those to an address that is no longer served.
        """
        if self._runner.server is None:
            await self._runner.setup()
        server = self._runner.server
        assert server is not None
        if self._listener:
            self._listener.close()
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(server, host, port, backlog=2 * MAX_REQUESTS)
        self.host = host
        self.port = self._listener.sockets[0].getsockname()[1]
        if reached_at(host) == host:  # It is one address, and not all of them.
            served = {socket.getsockname()[0] for socket in self._listener.sockets}
            for connection in server.connections:
                transport = connection.transport
                if transport and transport.get_extra_info("sockname")[0] not in served:
                    transport.abort()

    async def close(self) -> None:
        """Drop every connection, which also stops the engines' work on them."""
        if self._listener:
            self._listener.close()
        server = self._runner.server
        for connection in server.connections if server else ():
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()
