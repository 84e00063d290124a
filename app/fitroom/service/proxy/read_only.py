"""Requests that only read: lists, properties and the engine's web page. They wake no model."""

import asyncio
import json
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web

from fitroom.core.errors import FitroomError
from fitroom.core.server import Launch
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.service.proxy.adapter import key_header
from fitroom.service.proxy.forward import engine_url, returned_headers
from fitroom.service.proxy.interface import ListedModel, Models

POLLED = ("/props", "/metrics", "/slots")
_PAGE_FILES = (".html", ".js", ".css", ".ico", ".svg", ".png", ".json", ".webmanifest", ".woff2")
_MAX_KEPT = 64


class _KeptReply(NamedTuple):
    content: bytes
    headers: dict[str, str]
    launch: Launch | None  # The one that it describes.


def is_page_file(request: web.Request) -> bool:
    is_file = request.path == "/" or request.path.endswith(_PAGE_FILES)
    return is_file and request.method in ("GET", "HEAD")


class ReadOnlyRoutes:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._kept: dict[tuple[str | None, str], _KeptReply] = {}

    async def read(
        self, models: Models, request: web.Request, model_id: str | None, has_key: bool
    ) -> web.Response | None:
        """Return the engine's reply if it is awake, or else its last one."""
        grant = models.awake(model_id)
        place = (model_id, request.path)
        launch = models.launch_of(model_id) if request.path in POLLED else None
        # Without the key it is the engine that refuses, and only llama.cpp can be trusted to.
        if grant and (has_key or grant.endpoint.dialect == "llama.cpp"):
            headers = key_header(grant.endpoint) if has_key else {}
            if is_page_file(request):  # The engine has these only in compressed form.
                headers["Accept-Encoding"] = request.headers.get("Accept-Encoding", "identity")
            with suppress(aiohttp.ClientError):
                url = engine_url(grant.endpoint, request)
                async with self._session.get(url, headers=headers, allow_redirects=False) as reply:
                    content = await reply.read()
                    returned = returned_headers(reply.headers)
                is_public = not has_key or request.path in POLLED  # To whoever may ask for it.
                has_room = place in self._kept or len(self._kept) < _MAX_KEPT
                if reply.status == 200 and is_public and has_room:
                    self._kept[place] = _KeptReply(content, returned, launch)
                return web.Response(body=content, status=reply.status, headers=returned)
        kept = self._kept.get(place)
        if kept and launch is kept.launch:
            return web.Response(body=kept.content, headers=kept.headers)
        return None

    async def list_models(self, models: Models, name: str) -> web.Response:
        """Return the list, or one entry. OpenAI's and Anthropic's fields stand side by side."""
        entries = [_entry(model) for model in await models.listing()]
        own = await self._engines_list(models)
        if entries and entries[0]["id"] == CURRENT_MODEL:
            entries[0] |= {**next(iter(own.get("data", ())), {}), "id": CURRENT_MODEL}
        if not name:
            ends = {"first_id": entries[0]["id"], "last_id": entries[-1]["id"]} if entries else {}
            listing = {"object": "list", "data": entries, "has_more": False}
            return web.json_response(own | listing | ends)
        named = await models.identify(name)
        for entry in entries:
            if entry["id"] == (named.id if named else CURRENT_MODEL):
                return web.json_response(entry)
        raise FitroomError("model_not_found", "No model is chosen. /v1/models lists them all.")

    async def _engines_list(self, models: Models) -> dict[str, Any]:
        with suppress(aiohttp.ClientError, ValueError, TimeoutError):
            grant = models.awake(None)
            if grant:
                url = f"{grant.endpoint.url}/v1/models"
                key = key_header(grant.endpoint)
                async with asyncio.timeout(2), self._session.get(url, headers=key) as reply:
                    return dict(json.loads(await reply.read())) if reply.ok else {}
        return {}


def _entry(model: ListedModel) -> dict[str, Any]:
    meta = {"size": model.size_bytes} | ({"n_ctx": model.context} if model.context else {})
    return {
        "id": model.id,
        "object": "model",
        "type": "model",
        "display_name": model.title,
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
        "owned_by": "fitroom",
        "state": model.state,
        "purpose": "embedding" if model.embeds else "chat",
        "meta": meta,
    }
