"""Takes one request to its model, through any load or restart, and streams the answer back."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial

import aiohttp
from aiohttp import web
from yarl import URL

from fitroom.core.errors import FitroomError
from fitroom.core.server import Endpoint
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.service.proxy import repairs
from fitroom.service.proxy.bodies import Body, Outline
from fitroom.service.proxy.errors import engine_fields, error_reply, incurable, is_anthropic
from fitroom.service.proxy.interface import Grant, Models
from fitroom.service.proxy.records import Recorder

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
_FOR_ONE_HOP = {"connection", "keep-alive", "transfer-encoding", "te", "upgrade", "content-length"}
_NOT_SENT = _FOR_ONE_HOP | {
    *("host", "origin", "cookie", "expect", "authorization", "x-api-key"),
    *("accept-encoding", "content-encoding"),  # So that errors and figures can be read.
}
_LATE = ("SECOND-RULE", "THIRD-RULE", "FOURTH-RULE")
_PROBE = [
    {"role": role, "content": text}
    for role, text in (
        *(("system", "A"), ("system", _LATE[0]), ("user", "B"), ("assistant", "C")),
        *(("system", _LATE[1]), ("developer", _LATE[2]), ("user", "D")),
    )
]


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


def key_header(endpoint: Endpoint) -> dict[str, str]:
    return {"Authorization": f"Bearer {endpoint.api_key}"}


async def identify(models: Models, request: web.Request, name: str = "") -> str | None:
    """Return the id of the model that a request names, or None for the chosen model."""
    name = name or request.query.get("model", "")
    if name in ("", CURRENT_MODEL):
        return None
    model = await models.identify(name)
    if model and model.embeds and request.path.endswith(_WRITING):
        message = f"{model.id} is an embedding model. Name a chat model from /v1/models."
        raise FitroomError("bad_request", message)
    return model.id if model else None


class Forwarder:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._keeps_late: dict[Endpoint, bool] = {}  # Each start of a model has a key of its own.

    async def forward(
        self, models: Models, request: web.Request, recorder: Recorder
    ) -> web.StreamResponse:
        with closing(Body()) as body:
            await body.receive(request)
            outline = await body.outline()
            model_id = await identify(models, request, outline.model)
            recorder.model = model_id or ""
            deaths = 0
            for _ in range(_MAX_REFUSED_CONNECTIONS):
                async with models.turn(model_id) as grant:
                    recorder.model = grant.model_id
                    try:
                        await self._adapt(body, outline, grant.endpoint)
                        return await self._exchange(request, body, grant, recorder)
                    except aiohttp.ClientConnectorError:
                        pass  # The engine has just died, and its runner has yet to notice.
                    except aiohttp.ClientError:  # Nothing has reached the client yet.
                        deaths += 1
                if deaths == _MAX_ENGINE_DEATHS:
                    break
                await asyncio.sleep(_RETRY_S)
        message = "The engine stopped each time that it was given this request. See its log."
        raise FitroomError("unavailable", message)

    async def _adapt(self, body: Body, outline: Outline, endpoint: Endpoint) -> None:
        if endpoint.dialect != "llama.cpp":  # Only llama.cpp answers to any name.
            if outline.model != endpoint.model:
                await body.change(partial(repairs.rename_model, endpoint.model))
        elif outline.has_late_instruction and not await self._keeps_late_instructions(endpoint):
            await body.change(repairs.fold_late_instructions)

    async def _keeps_late_instructions(self, endpoint: Endpoint) -> bool:
        """Try the template, because one that drops late instructions does so in silence."""
        if endpoint not in self._keeps_late:
            url = f"{endpoint.url}/apply-template"
            probe = {"messages": _PROBE}
            async with self._session.post(url, json=probe, headers=key_header(endpoint)) as reply:
                prompt = await reply.read() if reply.ok else b""
            latest = dict(list(self._keeps_late.items())[-32:])
            self._keeps_late = latest | {endpoint: all(t.encode() in prompt for t in _LATE)}
        return self._keeps_late[endpoint]

    async def _exchange(
        self, request: web.Request, body: Body, grant: Grant, recorder: Recorder
    ) -> web.StreamResponse:
        endpoint = grant.endpoint
        headers = {k: v for k, v in request.headers.items() if k.lower() not in _NOT_SENT}
        untried: dict[str, Iterator[repairs.Repair]] = {}
        for _ in range(_MAX_REPAIRS):
            async with self._session.request(
                request.method,
                engine_url(endpoint, request),
                data=body.payload() if body.size else None,
                headers=headers | key_header(endpoint) | {"Content-Length": str(body.size)},
                allow_redirects=False,
            ) as reply:
                if reply.status < 400:
                    return await _stream(request, reply, grant, recorder)
                content = (await reply.read())[:_MAX_ERROR_BYTES]
            fields = engine_fields(content)
            said = str(fields.get("message", ""))
            fault = repairs.fault_of(said)
            for repair in untried.setdefault(fault, repairs.repairs_for(fault)):
                if await body.change(repair):
                    break
            else:
                break
        if reply.status >= 500 and (error := incurable(said)):
            raise error
        recorder.error = str(fields.get("type") or "refused")[
            :60
        ]  # Its message may quote a prompt.
        if is_anthropic(request):
            return error_reply(request, reply.status, fields)
        returned = returned_headers(reply.headers)
        return web.Response(body=content, status=reply.status, headers=returned)


async def _stream(
    request: web.Request, reply: aiohttp.ClientResponse, grant: Grant, recorder: Recorder
) -> web.StreamResponse:
    chunk = await reply.content.readany()  # Until this has come, the request can be sent again.
    response = web.StreamResponse(status=reply.status, headers=returned_headers(reply.headers))
    response.content_length = reply.content_length
    try:
        await response.prepare(request)
        while chunk:
            await _write(response, chunk, grant)
            recorder.see(chunk)
            chunk = await reply.content.readany()
    except ConnectionResetError:
        recorder.error = "The client hung up."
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
