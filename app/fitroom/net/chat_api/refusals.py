"""Puts a chat endpoint's errors into words."""

import re
from typing import Any

from fitroom.core.errors import FitroomError, Fix
from fitroom.core.server import Endpoint
from fitroom.net.retry import status_words

_MAX_QUOTED = 600
_TOO_LONG = re.compile(r"exceed_context_size|context.(size|length|window)|max_model_len", re.I)
_CODES = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    413: "too_large",
    429: "rate_limited",
    503: "server_busy",
}


class ContextFull(FitroomError):
    def __init__(self, prompt_tokens: int | None, context: int | None) -> None:
        sizes = (
            f"The conversation takes {prompt_tokens:,} tokens, and the context holds {context:,}."
            if prompt_tokens and context
            else "The conversation is longer than the model's context."
        )
        if context and prompt_tokens and prompt_tokens <= context:
            sizes = f"The conversation has filled the context of {context:,} tokens."
        super().__init__("context_full", sizes)
        self.prompt_tokens = prompt_tokens
        self.context = context


def refusal(endpoint: Endpoint, status: int, error: Any) -> FitroomError:
    """`error` is whatever the server sent: an object with a message, or plain text."""
    fields = error if isinstance(error, dict) else {"message": error}
    said = " ".join(str(fields.get("message") or fields.get("detail") or "").split())
    if endpoint.api_key:  # some servers quote the key that they refused
        said = said.replace(endpoint.api_key, "…")
    said = said[:_MAX_QUOTED]
    if status not in _CODES and _TOO_LONG.search(f"{fields.get('type')} {said}"):
        sizes = (fields.get(key) for key in ("n_prompt_tokens", "n_ctx"))
        return ContextFull(*(size if isinstance(size, int) else None for size in sizes))
    if status in _CODES:
        words = status_words("The server", status, bool(endpoint.api_key), wait_s=0)
        return FitroomError(
            _CODES[status], f"{words}.", Fix.RETRY if status in (429, 503) else None, said
        )
    cause = said.rstrip(".") or f"status {status}"
    return FitroomError("server_error", f"The server could not answer: {cause}.", Fix.RETRY)
