"""Reports a prompt that is over the context in the way that makes each agent compact and go on."""

import json
from collections import deque
from contextlib import suppress

from aiohttp import web

from fitroom.service.proxy.errors import error_reply, is_anthropic
from fitroom.service.proxy.repairs import Json

_MORE_THAN_ANY_CONTEXT = 100_000_000
_MAX_TURNS = 64


class Overflow(Exception):
    """The engine has refused a prompt for its length."""

    TYPE = "exceed_context_size_error"

    def __init__(self, refusal: Json) -> None:
        self.refusal = refusal


class OverflowReplies:
    def __init__(self) -> None:
        # The turns of Codex that were told to compact, and in which no prompt has fitted since.
        self._told_to_compact: deque[str] = deque(maxlen=_MAX_TURNS)

    def note_fit(self, request: web.Request) -> None:
        if self._told_to_compact:
            with suppress(ValueError):
                self._told_to_compact.remove(_codex_turn(request))

    def reply(self, request: web.Request, refusal: Json, is_event_stream: bool) -> web.Response:
        """`is_event_stream` is for the Responses route, where the error is an event."""
        error = {"code": "context_length_exceeded", "message": _message(request, refusal)}
        if not is_event_stream:
            return error_reply(request, 400, refusal | error)
        turn = _codex_turn(request)
        if not turn or turn in self._told_to_compact:
            return _events({"status": "failed", "error": error})
        # No error makes Codex compact, and after one every later turn fails. It compacts when an
        # answer that does not end the turn reports more tokens than it believes the context holds.
        self._told_to_compact.append(turn)
        usage = {
            "input_tokens": refusal.get("n_prompt_tokens", 0),
            "output_tokens": 0,
            "total_tokens": _MORE_THAN_ANY_CONTEXT,
        }
        return _events({"status": "completed", "end_turn": False, "usage": usage})


def _message(request: web.Request, refusal: Json) -> str:
    """Agents match on the hosted service's sentence or on llama.cpp's, so this has both."""
    asked = refusal.get("n_prompt_tokens")
    context = refusal.get("n_ctx")
    if is_anthropic(request):
        hosted = f"prompt is too long: {asked} tokens > {context} maximum"
    else:
        hosted = (
            f"This model's maximum context length is {context} tokens. "
            f"However, your messages resulted in {asked} tokens"
        )
    return f"{hosted}: {refusal.get('message')}."


def _codex_turn(request: web.Request) -> str:
    """Return the id of Codex's turn, or "" for its request to compact and for other clients."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        metadata = json.loads(request.headers["X-Codex-Turn-Metadata"])
        if metadata["request_kind"] == "turn":
            return str(metadata["turn_id"])
    return ""


def _events(ending: Json) -> web.Response:
    response = {"id": "resp_overflow", "object": "response", "output": []}
    events: list[Json] = [
        {"type": "response.created", "response": response | {"status": "in_progress"}},
        {"type": f"response.{ending['status']}", "response": response | ending},
    ]
    text = "".join(
        f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': number})}\n\n"
        for number, event in enumerate(events)
    )
    return web.Response(text=text, content_type="text/event-stream")
