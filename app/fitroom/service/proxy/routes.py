"""Decides what becomes of each request: refused, answered here, or passed to an engine."""

import asyncio
from collections.abc import Callable

import aiohttp
from aiohttp import web

from fitroom.core.errors import FitroomError, explain_and_log
from fitroom.core.server import RequestRecord
from fitroom.service.proxy.access import Access
from fitroom.service.proxy.errors import error_reply, status_of
from fitroom.service.proxy.forward import Forwarder
from fitroom.service.proxy.interface import CONTROL_PATH, MAX_REQUESTS, Models
from fitroom.service.proxy.looks import POLLED, Looks, is_page_file
from fitroom.service.proxy.records import Recorder

_HUNG_UP = 499  # nginx's status for it
_NO_KEY = "Invalid API Key. `fitroom serve --print-key` prints the right one."


class Routes:
    def __init__(
        self,
        models: Models,
        access: Callable[[], Access],
        session: aiohttp.ClientSession,
        on_record: Callable[[RequestRecord], object],
    ) -> None:
        self._models = models
        self._access = access
        self._on_record = on_record
        self._forwarder = Forwarder(models, session)
        self._looks = Looks(models, session)
        self._open_requests = 0

    async def handle(self, request: web.Request) -> web.StreamResponse:
        recorder = Recorder(request.headers.get("User-Agent", ""), request.path)
        status = _HUNG_UP
        try:
            response = await self._answer(request, recorder)
            status = response.status
        except asyncio.CancelledError:
            recorder.error = recorder.error or "The client hung up."
            raise
        except Exception as error:
            failure = explain_and_log(error, "A request")
            status = status_of(failure)
            recorder.error = failure.message
            fields = {"message": failure.message, "reason": failure.code}
            response = error_reply(request, status, fields)
        finally:
            if request.method == "POST" and not request.path.startswith(CONTROL_PATH):
                self._on_record(recorder.record(status))
        return response

    async def allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._access().may_read(request.headers):
            asked = request.headers.get("Access-Control-Request-Headers", "*")
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Allow-Credentials"] = "true"
            response.headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            response.headers["Access-Control-Allow-Headers"] = asked
            response.headers.add("Vary", "Origin")

    async def _answer(self, request: web.Request, recorder: Recorder) -> web.StreamResponse:
        access = self._access()
        path = request.path
        is_look = request.method in ("GET", "HEAD")
        if path.startswith(CONTROL_PATH) and access.has_control_key(request.headers):
            command = path.removeprefix(CONTROL_PATH)
            body = await request.read()
            return web.Response(body=await asyncio.to_thread(self._models.control, command, body))
        has_key = access.has_key(request.headers)
        is_health = is_look and path in ("/health", "/v1/health")
        if not (has_key or is_health or is_page_file(request) or request.method == "OPTIONS"):
            raise FitroomError("unauthorized", _NO_KEY)
        access.check_sender(request.headers)
        if request.method == "OPTIONS":
            return web.Response()
        if is_health:
            if self._models.is_loading():
                raise FitroomError("unavailable", "Loading model")
            return web.json_response({"status": "ok"})
        if is_look and (response := await self._look(request, has_key)) is not None:
            return response
        if not has_key:
            message = "The engine's web page is there only while a model of llama.cpp is awake."
            raise FitroomError("unavailable", message)
        return await self._forward(request, recorder)

    async def _look(self, request: web.Request, has_key: bool) -> web.Response | None:
        path = request.path
        if not has_key:
            return await self._looks.look(request, None, has_key)
        if f"{path}/".startswith(("/v1/models/", "/models/")):
            return await self._looks.models(path.partition("/models/")[2])
        if path in POLLED or is_page_file(request):
            return await self._looks.look(request, await self._forwarder.identify(request), has_key)
        return None

    async def _forward(self, request: web.Request, recorder: Recorder) -> web.StreamResponse:
        if self._open_requests >= MAX_REQUESTS:
            message = f"{MAX_REQUESTS} requests are waiting already. Try again later."
            raise FitroomError("queue_full", message)
        self._open_requests += 1
        try:
            return await self._forwarder.forward(request, recorder)
        finally:
            self._open_requests -= 1
