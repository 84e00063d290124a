"""Corrects llama.cpp's replies where they differ from what the client's dialect promises.

A corrector serves one request. This module does no I/O.
"""

import json
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from fitroom.service.proxy.repairs import Json
from fitroom.service.proxy.translate import ClientTool


class Corrector(Protocol):
    def whole(self, reply: Json) -> None:
        """Correct a reply that is not streamed, in place."""

    def event(self, event: Json) -> list[Json]:
        """Return the events to pass on in place of this one of a stream."""


def corrected(corrector: Corrector, content: bytes) -> bytes:
    reply = _decoded(content)
    corrector.whole(reply)
    return msgspec.json.encode(reply)


class CorrectedStream:
    def __init__(self, corrector: Corrector) -> None:
        self._corrector = corrector
        self._names_events = False
        self.rest = b""  # The start of an event whose end has not come yet.

    def feed(self, chunk: bytes) -> bytes:
        *events, self.rest = (self.rest + chunk).split(b"\n\n")
        return b"".join(map(self._event, events))

    def _event(self, text: bytes) -> bytes:
        data = text.partition(b"data: ")[2]
        if data == b"[DONE]" and self._names_events:
            return b""  # Only streams of unnamed events end with this.
        if not data.startswith(b"{"):
            return text + b"\n\n"
        return b"".join(map(self._encoded, self._corrector.event(_decoded(data))))

    def _encoded(self, event: Json) -> bytes:
        head = b""
        if "type" in event:
            self._names_events = True
            head = f"event: {event['type']}\n".encode()
        return head + b"data: " + msgspec.json.encode(event) + b"\n\n"


def _decoded(content: bytes) -> Json:
    return msgspec.json.decode(content, type=dict[str, Any])


class Responses:
    """The engine calls every answer complete, and leaves out the indexes that SDKs go by."""

    def __init__(self, tools: dict[str, ClientTool], limit: object, context: int | None) -> None:
        self._tools = tools
        self._limit = limit if isinstance(limit, int) and limit > 0 else None
        self._context = context
        self._places: dict[str, int] = {}  # Each item's index in the output, by its id.
        self._text_calls: set[str] = set()
        self._events = 0

    def whole(self, reply: Json) -> None:
        output = reply.setdefault("output", [])
        for item in output:
            self._restore_tool(item)
        if reply.get("status") == "completed" and self._was_cut(reply.get("usage") or {}):
            reply["status"] = "incomplete"
            reply["incomplete_details"] = {"reason": "max_output_tokens"}
            for item in output[-1:]:
                item["status"] = "incomplete"

    def event(self, event: Json) -> list[Json]:
        kind = event.get("type", "")
        if not kind:  # It is the engine's error.
            return [event]
        if "response" in event:
            self.whole(event["response"])
            if event["response"].get("status") == "incomplete":
                event["type"] = "response.incomplete"
        item = event.get("item", {})
        self._restore_tool(item)
        item_id = event.get("item_id") or item.get("id") or item.get("call_id")
        if item.get("type") == "custom_tool_call":
            self._text_calls.add(item_id)
        if "function_call_arguments" in kind and item_id in self._text_calls:
            return []  # The text arrives whole, with the finished item.
        if item_id:
            event.setdefault("output_index", self._places.setdefault(item_id, len(self._places)))
        if "_text." in kind or "content_part" in kind:
            event.setdefault("content_index", 0)
        if "output_text." in kind:
            event.setdefault("logprobs", [])
        event["sequence_number"] = self._events
        self._events += 1
        return [event]

    def _was_cut(self, usage: Json) -> bool:
        if self._limit and usage.get("output_tokens", 0) >= self._limit:
            return True
        return bool(self._context and usage.get("total_tokens", 0) >= self._context)

    def _restore_tool(self, item: Json) -> None:
        tool = self._tools.get(item.get("name", ""))
        if tool is None or item.get("type") != "function_call":
            return
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.takes_text:
            item["type"] = "custom_tool_call"
            item["input"] = item.pop("arguments", "")
            with suppress(ValueError, LookupError, TypeError):  # It was cut, or has not begun.
                item["input"] = json.loads(item["input"])["input"]


class Messages:
    """The engine calls a stop sequence the end of a turn, and cannot be held to one tool call."""

    def __init__(self, one_call_only: bool) -> None:
        self._one_call_only = one_call_only
        self._calls: list[int] = []  # The index of each tool call in the stream.

    def whole(self, reply: Json) -> None:
        if reply.get("stop_sequence") and reply.get("stop_reason") == "end_turn":
            reply["stop_reason"] = "stop_sequence"
        if self._one_call_only and "content" in reply:
            calls = [block for block in reply["content"] if block["type"] == "tool_use"]
            others = [block for block in reply["content"] if block["type"] != "tool_use"]
            reply["content"] = others + calls[:1]

    def event(self, event: Json) -> list[Json]:
        if "type" not in event:  # It is the engine's error, whose name is not in its data.
            return [{"type": "error", "error": event.get("error", event)}]
        if event["type"] == "message_delta":
            self.whole(event["delta"])
        if event.get("content_block", {}).get("type") == "tool_use":
            self._calls.append(event["index"])
        return [] if self._one_call_only and event.get("index") in self._calls[1:] else [event]


class Completions:
    """The engine gives probabilities in a chat's form, where this route's clients find none."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}  # The length of each choice's text so far.

    def whole(self, reply: Json) -> None:
        for choice in reply.get("choices", ()):
            logprobs = choice.get("logprobs") or {}
            if "content" not in logprobs:
                continue
            tokens = logprobs["content"]
            logprobs["tokens"] = [each["token"] for each in tokens]
            logprobs["token_logprobs"] = [each["logprob"] for each in tokens]
            logprobs["top_logprobs"] = [
                {top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in tokens
            ]
            logprobs["text_offset"] = []
            for token in logprobs["tokens"]:
                offset = self._offsets.get(choice["index"], 0)
                logprobs["text_offset"].append(offset)
                self._offsets[choice["index"]] = offset + len(token)

    def event(self, event: Json) -> list[Json]:
        self.whole(event)
        return [event]
