"""Takes one request to its model, through any load or restart, and streams the answer back."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import closing

import aiohttp
from aiohttp import web
from yarl import URL

from fitroom.core.errors import FitroomError
from fitroom.core.server import Endpoint
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.service.proxy import errors, fields, repairs
from fitroom.service.proxy.adapter import Adapter, EngineFacts, key_header
from fitroom.service.proxy.bodies import Body
from fitroom.service.proxy.interface import Grant, Models
from fitroom.service.proxy.overflow import Overflow, OverflowReplies
from fitroom.service.proxy.records import Recorder
from fitroom.service.proxy.replies import CorrectedStream, Corrector, corrected

_MAX_ENGINE_DEATHS = 3  # Under one request, which may be what kills it.
_MAX_REFUSED_CONNECTIONS = 100
_RETRY_S = 0.15
_STALL_LOOK_S = 1
# A client that reads nothing for this long is dropped: sooner if others wait for its model to go.
STALL_IN_THE_WAY_S = 20
STALL_S = 600
_MAX_REPAIRS = 12
_MAX_ERROR_BYTES = 65_536
_WRITING = ("/completion", "/completions", "/messages", "/responses", "/infill")
_EMBEDDING = ("/embedding", "/embeddings")
_FOR_ONE_HOP = {"connection", "keep-alive", "transfer-encoding", "te", "upgrade", "content-length"}
_NOT_SENT = _FOR_ONE_HOP | {
    *("host", "origin", "cookie", "expect", "authorization", "x-api-key"),
    *("accept-encoding", "content-encoding"),  # So that errors and figures can be read.
}


class _ReaderStalled(Exception):
    pass


def returned_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in headers.items()
        if name.lower() not in _FOR_ONE_HOP and not name.lower().startswith("access-control-")
    }


def engine_url(endpoint: Endpoint, request: web.Request) -> URL:
    return URL(f"{endpoint.url}/{request.rel_url.raw_path_qs.lstrip('/')}", encoded=True)


async def identify(
    models: Models, request: web.Request, name: str, recorder: Recorder
) -> str | None:
    """Return the id of the model that a request names, or None for the chosen model."""
    name = name or request.query.get("model", "")
    for_vectors = request.path.endswith(_EMBEDDING)
    if name in ("", CURRENT_MODEL) and not for_vectors:
        return None
    try:
        model = await models.identify(name, for_vectors)
    except FitroomError as error:
        if error.code in ("model_not_found", "ambiguous_model") and name.isprintable():
            recorder.unknown_model = name[:200] or CURRENT_MODEL
        raise
    if model and model.embeds and request.path.endswith(_WRITING):
        message = f"{model.id} is an embedding model. Name a chat model from /v1/models."
        raise FitroomError("bad_request", message)
    return model.id if model else None


class Forwarder:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._facts = EngineFacts(session)
        self._overflows = OverflowReplies()

    async def forward(
        self, models: Models, request: web.Request, recorder: Recorder
    ) -> web.StreamResponse:
        with closing(Body()) as body:
            await body.receive(request)
            dialect = fields.dialect_of(request.path) if request.method == "POST" else None
            outline = await body.outline(must_be_json=dialect is not None)
            fields.check_token_numbers(dialect, outline)
            model_id = await identify(models, request, outline.model, recorder)
            adapter = Adapter(self._facts, request.path, body, outline)
            is_event_stream = dialect is fields.RESPONSES and outline.options.get("stream") is True
            recorder.model = model_id or ""
            deaths = 0
            for _ in range(_MAX_REFUSED_CONNECTIONS):
                async with models.turn(model_id) as grant:
                    recorder.model = grant.model_id
                    try:
                        await adapter.adapt(grant.endpoint)
                        return await self._exchange(request, body, grant, recorder, adapter)
                    except Overflow as overflow:
                        return self._overflows.reply(request, overflow.refusal, is_event_stream)
                    except aiohttp.ClientConnectorError:
                        pass  # The engine has just died, and its runner has yet to notice.
                    except aiohttp.ClientError:  # Nothing has reached the client yet.
                        deaths += 1
                if deaths == _MAX_ENGINE_DEATHS:
                    break
                await asyncio.sleep(_RETRY_S)
        message = "The engine stopped each time that it was given this request. See its log."
        raise FitroomError("unavailable", message)

    async def _exchange(
        self, request: web.Request, body: Body, grant: Grant, recorder: Recorder, adapter: Adapter
    ) -> web.StreamResponse:
        endpoint = grant.endpoint
        headers = {k: v for k, v in request.headers.items() if k.lower() not in _NOT_SENT}
        route = adapter.other_route
        url = URL(endpoint.url + route) if route else engine_url(endpoint, request)
        untried: dict[str, Iterator[repairs.Repair]] = {}
        for _ in range(_MAX_REPAIRS):
            async with self._session.request(
                request.method,
                url,
                data=body.payload() if body.size else None,
                headers=headers | key_header(endpoint) | {"Content-Length": str(body.size)},
                allow_redirects=False,
            ) as reply:
                if reply.status < 400:
                    self._overflows.note_fit(request)
                    return await _pass_on(request, reply, grant, recorder, adapter.corrector)
                content = (await reply.read())[:_MAX_ERROR_BYTES]
            refusal = errors.engine_fields(content)
            said = str(refusal.get("message", ""))
            fault = repairs.fault_of(said)
            for repair in untried.setdefault(fault, repairs.repairs_for(fault)):
                if await body.change(repair):
                    break
            else:
                break
        error = errors.incurable(said) if reply.status >= 500 else None
        if error:
            raise error
        if refusal.get("type") == Overflow.TYPE:
            recorder.error = "The prompt is longer than the model's context."
            raise Overflow(refusal)
        # The engine's message may quote a prompt, so only its type is kept.
        recorder.error = str(refusal.get("type") or "refused")[:60]
        if errors.is_anthropic(request):
            return errors.error_reply(request, reply.status, refusal)
        returned = returned_headers(reply.headers)
        return web.Response(body=content, status=reply.status, headers=returned)


async def _pass_on(
    request: web.Request,
    reply: aiohttp.ClientResponse,
    grant: Grant,
    recorder: Recorder,
    corrector: Corrector | None,
) -> web.StreamResponse:
    headers = returned_headers(reply.headers)
    if corrector and reply.content_type == "application/json":
        content = corrected(corrector, await reply.read())
        recorder.see(content)
        return web.Response(body=content, status=reply.status, headers=headers)
    events = CorrectedStream(corrector) if corrector else None
    chunk = await reply.content.readany()  # Until this has come, the request can be sent again.
    response = web.StreamResponse(status=reply.status, headers=headers)
    response.content_length = None if events else reply.content_length
    try:
        await response.prepare(request)
        while chunk:
            await _write(response, events.feed(chunk) if events else chunk, grant)
            recorder.see(chunk)
            chunk = await reply.content.readany()
        if events:
            await _write(response, events.rest, grant)
    except ConnectionResetError:
        pass  # A client may hang up, as when its user presses Stop. That is no error.
    except _ReaderStalled:
        recorder.error = "The client stopped reading."
        if request.transport:
            request.transport.abort()
    except aiohttp.ClientError:
        recorder.error = "The engine stopped in mid-answer."
        if request.transport:  # A clean end would pass half an answer for a whole one.
            request.transport.close()
    return response


async def _write(response: web.StreamResponse, chunk: bytes, grant: Grant) -> None:
    """Write a chunk, and raise if the client has stopped reading."""
    loop = asyncio.get_running_loop()
    began_at = loop.time()
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        limit_s = STALL_IN_THE_WAY_S if grant.is_in_the_way() else STALL_S
        if loop.time() - began_at >= limit_s:
            deadline.reschedule(loop.time())
        else:
            timer = loop.call_later(_STALL_LOOK_S, look)

    timer = loop.call_later(_STALL_LOOK_S, look)
    try:
        async with asyncio.timeout(None) as deadline:
            await response.write(chunk)
    except TimeoutError:
        raise _ReaderStalled from None
    finally:
        timer.cancel()
