"""Decides what becomes of each request: refused, answered here, or passed to an engine."""

import aiohttp
from aiohttp import web

from fitroom.core.errors import FitroomError, explain_and_log
from fitroom.service.proxy.access import OriginRefused
from fitroom.service.proxy.errors import error_reply, fields_of, status_of
from fitroom.service.proxy.forward import Forwarder, identify
from fitroom.service.proxy.interface import MAX_REQUESTS, Gate, Models
from fitroom.service.proxy.read_only import POLLED, ReadOnlyRoutes, is_page_file
from fitroom.service.proxy.records import Recorder

_HUNG_UP = 499  # This is nginx's status for it.
_COUNTING = ("/tokenize", "/detokenize", "/apply-template", "/count_tokens", "/input_tokens")
_NO_KEY = "Invalid API Key. `fitroom serve --print-key` prints the right one."


class Routes:
    def __init__(self, gate: Gate, session: aiohttp.ClientSession) -> None:
        self._gate = gate
        self._forwarder = Forwarder(session)
        self._read_only = ReadOnlyRoutes(session)
        self._open_requests = 0

    async def handle(self, request: web.Request) -> web.StreamResponse:
        recorder = Recorder(request.headers.get("User-Agent", ""), request.path)
        status = _HUNG_UP
        models = None
        try:
            models, has_key = self._gate.admit(request.headers)
            response = await self._answer(models, has_key, request, recorder)
            status = response.status
        except Exception as error:
            failure = explain_and_log(error, "A request")
            status = status_of(failure)
            recorder.error = failure.message
            if isinstance(failure, OriginRefused):
                recorder.refused_origin = failure.origin
            response = error_reply(request, status, fields_of(failure))
        finally:
            if models and _is_listed(request, recorder):
                models.record(recorder.record(status))
        return response

    async def allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._gate.access.may_read(request.headers):
            asked = request.headers.get("Access-Control-Request-Headers", "*")
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Allow-Credentials"] = "true"
            response.headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            response.headers["Access-Control-Allow-Headers"] = asked
            response.headers.add("Vary", "Origin")

    async def _answer(
        self, models: Models, has_key: bool, request: web.Request, recorder: Recorder
    ) -> web.StreamResponse:
        only_reads = request.method in ("GET", "HEAD")
        is_health = only_reads and request.path in ("/health", "/v1/health")
        if not (has_key or is_health or is_page_file(request) or request.method == "OPTIONS"):
            raise FitroomError("unauthorized", _NO_KEY)
        self._gate.access.check_sender(request.headers, request.method == "OPTIONS")
        if request.method == "OPTIONS":
            return web.Response()
        if is_health:
            if models.is_loading():
                raise FitroomError("unavailable", "Loading model")
            return web.json_response({"status": "ok"})
        response = await self._read(models, has_key, request, recorder) if only_reads else None
        if response is not None:
            return response
        if not has_key:
            message = "The engine's web page is there only while a model of llama.cpp is awake."
            raise FitroomError("unavailable", message)
        return await self._forward(models, request, recorder)

    async def _read(
        self, models: Models, has_key: bool, request: web.Request, recorder: Recorder
    ) -> web.Response | None:
        path = request.path
        if not has_key:
            return await self._read_only.read(models, request, None, has_key)
        if f"{path}/".startswith(("/v1/models/", "/models/")):
            return await self._read_only.list_models(models, path.partition("/models/")[2])
        if path in POLLED or is_page_file(request):
            model_id = await identify(models, request, "", recorder)
            return await self._read_only.read(models, request, model_id, has_key)
        return None

    async def _forward(
        self, models: Models, request: web.Request, recorder: Recorder
    ) -> web.StreamResponse:
        if self._open_requests >= MAX_REQUESTS:
            message = f"{MAX_REQUESTS} requests are waiting already. Try again later."
            raise FitroomError("queue_full", message)
        self._open_requests += 1
        try:
            return await self._forwarder.forward(models, request, recorder)
        finally:
            self._open_requests -= 1


def _is_listed(request: web.Request, recorder: Recorder) -> bool:
    """The list of requests shows work for a model, and the refusals that a setting would cure."""
    if recorder.refused_origin or recorder.unknown_model:
        return True
    return request.method == "POST" and not request.path.endswith(_COUNTING)
