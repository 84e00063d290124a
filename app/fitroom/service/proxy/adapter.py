"""Makes one request fit the engine that is to answer it, and asks that engine what it needs to."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import aiohttp
import msgspec

from fitroom.core.server import Endpoint
from fitroom.service.proxy import fields, repairs, replies, schema_messages
from fitroom.service.proxy.bodies import Body, Outline
from fitroom.service.proxy.errors import FieldRefused
from fitroom.service.proxy.translate import ClientTool, may_need_translation, translate

T = TypeVar("T")
_MAX_FACTS = 96
# On these routes the engine's reply repeats the name that was asked for, and not its own.
_ECHOING = ("/embeddings", "/rerank", "/reranking")
_LATE = ("SECOND-RULE", "THIRD-RULE", "FOURTH-RULE")
_LATE_HISTORY = [
    {"role": "system", "content": "A"},
    {"role": "system", "content": _LATE[0]},
    {"role": "user", "content": "B"},
    {"role": "assistant", "content": "C"},
    {"role": "system", "content": _LATE[1]},
    {"role": "developer", "content": _LATE[2]},
    {"role": "user", "content": "D"},
]
_PROBE_TOOL = {
    "name": "probe_tool",
    "description": "E",
    "parameters": {"type": "object", "properties": {"f": {"type": "string", "description": "G"}}},
}


def key_header(endpoint: Endpoint) -> dict[str, str]:
    return {"Authorization": f"Bearer {endpoint.api_key}"}


class EngineFacts:
    """Each is asked for once. Every start of a model has a key, and so an endpoint, of its own."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._known: dict[tuple[Endpoint, str], Any] = {}

    async def keeps_late_instructions(self, endpoint: Endpoint) -> bool:
        """Try the template, because one that drops late instructions does so in silence."""

        def keeps(reply: Any) -> bool:
            return all(text in reply["prompt"] for text in _LATE)

        body = {"messages": _LATE_HISTORY}
        return bool(await self._ask(endpoint, "late instructions", "/apply-template", body, keeps))

    async def drops_tools(self, endpoint: Endpoint) -> bool:
        """Try the template, because the engine answers without the tools that it leaves out."""

        def drops(reply: Any) -> bool:
            return _PROBE_TOOL["name"] not in reply["prompt"]

        tools = [{"type": "function", "function": _PROBE_TOOL}]
        body = {"messages": [{"role": "user", "content": "B"}], "tools": tools}
        return bool(await self._ask(endpoint, "tools", "/apply-template", body, drops))

    async def context(self, endpoint: Endpoint) -> int | None:
        """Return the tokens that one request may fill."""
        return await self._ask(
            endpoint,
            "context",
            "/props",
            None,
            lambda reply: int(reply["default_generation_settings"]["n_ctx"]),
        )

    async def vector_length(self, endpoint: Endpoint) -> int | None:
        def length(reply: Any) -> int:
            return len(reply["data"][0]["embedding"])

        return await self._ask(endpoint, "vectors", "/v1/embeddings", {"input": "a"}, length)

    async def _ask(
        self, endpoint: Endpoint, topic: str, route: str, body: object, read: Callable[[Any], T]
    ) -> T | None:
        """Return None if the engine refuses."""
        if (endpoint, topic) not in self._known:
            method = "GET" if body is None else "POST"
            url = endpoint.url + route
            key = key_header(endpoint)
            async with self._session.request(method, url, json=body, headers=key) as reply:
                fact = read(msgspec.json.decode(await reply.read())) if reply.ok else None
            latest = dict(list(self._known.items())[-_MAX_FACTS:])
            self._known = latest | {(endpoint, topic): fact}
        known: T | None = self._known[endpoint, topic]
        return known


class Adapter:
    """It may be asked again for the same request, after its engine has died."""

    def __init__(self, facts: EngineFacts, path: str, body: Body, outline: Outline) -> None:
        self._facts = facts
        self._dialect = fields.dialect_of(path)
        self._echoes_name = path.endswith(_ECHOING)
        self._counts_tokens = path.endswith(("/count_tokens", "/input_tokens"))
        self._body = body
        self._outline = outline
        self._tools: dict[str, ClientTool] = {}
        self._is_translated = False
        self.other_route: str | None = None  # The engine's route, if it is not the request's.
        self.corrector: replies.Corrector | None = None

    async def adapt(self, endpoint: Endpoint) -> None:
        """Change the body for this engine, and choose the corrector of its reply."""
        outline = self._outline
        if endpoint.dialect != "llama.cpp":  # Only llama.cpp answers to any name.
            if outline.model != endpoint.model:
                await self._body.change(partial(repairs.rename_model, endpoint.model))
            return
        if self._dialect and not self._is_translated:
            fields.check_refused(self._dialect, outline)
            if may_need_translation(self._dialect, outline):
                await self._body.change(partial(translate, self._dialect, self._tools))
            if outline.has_stray_result:
                await self._body.change(repairs.put_results_after_calls)
            if self._wants_schema() and await self._body.change(schema_messages.to_chat):
                self.other_route = schema_messages.ROUTE
            self._is_translated = True
        if self._offers_tools() and await self._facts.drops_tools(endpoint):
            reason = (
                f"The chat template of {endpoint.model} has no place for tools, so the model would "
                "never see them. Choose a model that can call tools, or go without them."
            )
            raise FieldRefused("tools", reason)
        if outline.has_late_instruction and not await self._facts.keeps_late_instructions(endpoint):
            await self._body.change(repairs.fold_late_instructions)
        if self._echoes_name and outline.model != endpoint.model:
            await self._body.change(partial(repairs.rename_model, endpoint.model))
        if self._dialect is fields.EMBEDDINGS:
            await self._check_dimensions(endpoint)
        self.corrector = await self._corrector(endpoint)

    def _offers_tools(self) -> bool:
        is_answered = self._dialect is not None and not self._counts_tokens
        is_off = self._outline.options.get("tool_choice") in ("none", {"type": "none"})
        return is_answered and bool(self._outline.tool_kinds) and not is_off

    def _wants_schema(self) -> bool:
        is_answered = self._dialect is fields.MESSAGES and not self._counts_tokens
        return is_answered and self._outline.has_output_format

    async def _check_dimensions(self, endpoint: Endpoint) -> None:
        """Only some models' vectors keep their meaning when cut, and no header says which."""
        wanted = self._outline.options.get("dimensions")
        length = None if wanted is None else await self._facts.vector_length(endpoint)
        if length and length != wanted:
            reason = f"This model's vectors have {length} numbers. Ask for that, or leave it out."
            raise FieldRefused("dimensions", reason)

    async def _corrector(self, endpoint: Endpoint) -> replies.Corrector | None:
        options = self._outline.options
        if self._counts_tokens:
            return None
        if self.other_route:
            return schema_messages.FromChat()
        if self._dialect is fields.RESPONSES:
            context = await self._facts.context(endpoint)
            return replies.Responses(self._tools, options.get("max_output_tokens"), context)
        if self._dialect is fields.MESSAGES:
            choice = options.get("tool_choice")
            one_call_only = isinstance(choice, dict) and choice.get("disable_parallel_tool_use")
            if one_call_only or options.get("stop_sequences"):
                return replies.Messages(bool(one_call_only))
        if self._dialect is fields.COMPLETIONS and options.get("logprobs") is not None:
            return replies.Completions()
        return None
