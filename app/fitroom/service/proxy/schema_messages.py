"""Takes an Anthropic request for JSON of a schema through the engine's chat route, and back.

llama.cpp's own Anthropic route drops the schema. This module does no I/O.
"""

import json

from fitroom.service.proxy.errors import FieldRefused
from fitroom.service.proxy.repairs import Json

ROUTE = "/v1/chat/completions"
_SAME = ("max_tokens", "stream", "temperature", "top_k", "top_p", "chat_template_kwargs")
# Each kind of text in a chat's reply, and the block that holds it in a message.
_TEXTS = {"reasoning_content": "thinking", "content": "text"}


def to_chat(body: Json) -> bool:
    """Change a translated request in place, unless that has left it without a schema."""
    if "format" not in body["output_config"]:
        return False
    if body.get("stop_sequences"):
        raise FieldRefused("stop_sequences", "They would cut the JSON short. Leave them out.")
    try:
        chat = _chat_request(body)
    except (TypeError, AttributeError, LookupError) as error:
        reason = "It needs a `schema`, and well-formed messages."
        raise FieldRefused("output_config.format", reason) from error
    body.clear()
    body.update(chat)
    return True


def _chat_request(body: Json) -> Json:
    chat = {name: body[name] for name in _SAME if name in body}
    schema = {"schema": body["output_config"]["format"]["schema"]}
    chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    chat["stream_options"] = {"include_usage": True}
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    chat["messages"] = [turn for each in system + body["messages"] for turn in _chat_turns(each)]
    budget = (body.get("thinking") or {}).get("budget_tokens")
    if budget:
        chat["thinking_budget_tokens"] = budget
    return chat


def _chat_turns(message: Json) -> list[Json]:
    if isinstance(message["content"], str):
        return [message]
    results = []
    turn = {"role": message["role"], "content": _chat_parts(message["content"])}
    for block in message["content"]:
        if block["type"] == "tool_result":
            content = block["content"]
            parts = content if isinstance(content, str) else _chat_parts(content)
            results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": parts})
        elif block["type"] == "thinking":
            turn["reasoning_content"] = turn.get("reasoning_content", "") + block["thinking"]
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block["input"])}
            call = {"id": block["id"], "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
    return results if results and not turn["content"] else [*results, turn]


def _chat_parts(blocks: list[Json]) -> list[Json]:
    parts = []
    for block in blocks:
        if block["type"] == "text":
            parts.append({"type": "text", "text": block["text"]})
        elif block["type"] == "image":
            source = block["source"]
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


class FromChat:
    """The corrector that turns the chat's reply into a message."""

    def __init__(self) -> None:
        self._has_begun = False
        self._index = -1
        self._open_kind = ""
        self._finish_reason = ""

    def whole(self, reply: Json) -> None:
        choice = reply["choices"][0]
        said = choice["message"]
        blocks = [_text_block(kind, said[key]) for key, kind in _TEXTS.items() if said.get(key)]
        message = _message(reply) | {"content": blocks} | _ending(choice["finish_reason"])
        reply.clear()
        reply.update(message)

    def event(self, event: Json) -> list[Json]:
        if "error" in event:
            return [{"type": "error", "error": event["error"] | {"type": "api_error"}}]
        events = [] if self._has_begun else [{"type": "message_start", "message": _message(event)}]
        self._has_begun = True
        for choice in event["choices"]:
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            events += self._deltas(choice["delta"])
        if event.get("usage"):  # It comes last.
            ending = {"delta": _ending(self._finish_reason), "usage": _usage(event)}
            events += [*self._close(), {"type": "message_delta"} | ending, {"type": "message_stop"}]
        return events

    def _deltas(self, delta: Json) -> list[Json]:
        events = []
        for key, kind in _TEXTS.items():
            if delta.get(key):
                if kind != self._open_kind:
                    events += self._open(_text_block(kind, ""))
                events.append(self._delta({"type": f"{kind}_delta", kind: delta[key]}))
        return events

    def _open(self, block: Json) -> list[Json]:
        closing = self._close()
        self._index += 1
        self._open_kind = block["type"]
        opening = {"type": "content_block_start", "index": self._index, "content_block": block}
        return [*closing, opening]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": self._index}] if self._open_kind else []


def _message(reply: Json) -> Json:
    return {
        "id": reply["id"],
        "type": "message",
        "role": "assistant",
        "model": reply["model"],
        "content": [],
        "usage": _usage(reply),
    }


def _ending(finish_reason: str) -> Json:
    reason = "max_tokens" if finish_reason == "length" else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(reply: Json) -> Json:
    usage = reply.get("usage") or {}
    reused = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return {
        "input_tokens": usage.get("prompt_tokens", 0) - reused,
        "cache_read_input_tokens": reused,
        "output_tokens": usage.get("completion_tokens", 0),
    }


def _text_block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})
