"""Errors in the client's own dialect. What can never succeed gets a 4xx, so agents do not retry."""

import json
import re
from contextlib import suppress
from typing import Any

from aiohttp import web

from fitroom.core.errors import FitroomError, Fix

_STATUSES = {
    "unauthorized": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "too_large": 413,
    "queue_full": 429,
    "unexpected": 500,
    "unavailable": 503,
    "cancelled": 503,
}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_NAME_ONE = "Name {} from /v1/models as the request's model."
# What the engine says, with a status that invites a retry, and what we say in its place.
_CURES = {
    "image input is not supported": (
        "This model cannot see images as it runs now. Run it with Images on (--vision), choose a "
        "model that has a projector, or leave the image out."
    ),
    "(audio|video) input is not supported": "This model takes no audio or video. Leave it out.",
    "does not support embeddings": "This model makes no embeddings. "
    + _NAME_ONE.format("an embedding model"),
    "does not support reranking": "This model cannot rerank. " + _NAME_ONE.format("a reranker"),
    "Infill is not supported": "This model cannot fill in the middle. "
    + _NAME_ONE.format("a model for code"),
    "does not (support )?logits computation": "This is an embedding model, which writes no "
    "answers. " + _NAME_ONE.format("a chat model"),
    "too large to process": "The input is longer than the model's context. Split it, or run the "
    "model with a longer one (--ctx).",
    "Failed to (load|decode) image|Invalid (url|base64)": "An image could not be read. Send a PNG "
    "or JPEG file as a data: URL.",
    r"json\.exception\.(parse_error|type_error|out_of_range)": "The request is not the JSON that "
    "this route takes. Check it, and the arguments of its tool calls.",
}
_TEMPLATE = re.compile(r"Jinja Exception: (.{0,300})")


class FieldRefused(FitroomError):
    """A field of the request asks for what a local model cannot do."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__("unsupported_field", f"Fitroom cannot honour `{field}`. {reason}")
        self.field = field


def incurable(said: str) -> FitroomError | None:
    """From the message of an engine's 5xx, where sending the same request again cannot help."""
    found = _TEMPLATE.search(said)
    if found:
        return FitroomError(
            "template_refused", f"The model's chat template refuses this request: {found[1]}"
        )
    cures = (cure for fault, cure in _CURES.items() if re.search(fault, said))
    cure = next(cures, None)
    return FitroomError("bad_request", cure) if cure else None


def status_of(error: FitroomError) -> int:
    may_pass = error.fix in (Fix.RETRY, Fix.REPLAN)
    return _STATUSES.get(error.code, 503 if may_pass else 400)


def fields_of(error: FitroomError) -> dict[str, Any]:
    fields = {"message": error.message, "reason": error.code}
    if isinstance(error, FieldRefused):
        fields["param"] = error.field
    if error.code == "model_not_found":  # OpenAI's clients look for this code.
        fields["code"] = error.code
    return fields


def engine_fields(content: bytes) -> dict[str, Any]:
    with suppress(ValueError, AttributeError):
        reply = json.loads(content)
        fields = reply.get("error", reply)
        if isinstance(fields, dict):
            return fields
    return {"message": content[:1000].decode(errors="replace")}


def error_reply(request: web.Request, status: int, fields: dict[str, Any]) -> web.Response:
    usual = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    reply: dict[str, Any] = {"error": {"code": status, "type": usual} | fields}
    if is_anthropic(request):
        reply = {"type": "error", "error": reply["error"] | {"type": usual}}
    headers = {"Retry-After": "5"} if status in (429, 503) else {}
    return web.json_response(reply, status=status, headers=headers)


def is_anthropic(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
