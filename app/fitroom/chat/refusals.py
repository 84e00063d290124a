"""Puts a chat endpoint's errors into words."""

import re
from typing import Any

from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.server import Endpoint

_MAX_QUOTED = 600
_TOO_LONG = re.compile(r"exceed_context_size|context.(size|length|window)|max_model_len", re.I)
_BY_STATUS = {
    401: ("unauthorized", "The server refused the API key (401). Check the key."),
    403: ("unauthorized", "The server does not allow this API key to do that (403)."),
    404: ("not_found", "The server has no such model or address (404)."),
    413: ("too_large", "The message is larger than the server accepts (413)."),
    429: ("rate_limited", "The server is taking no more requests for now (429). Try again soon."),
    503: ("server_busy", "The server is loading or busy (503). Try again soon."),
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
    if status not in _BY_STATUS and _TOO_LONG.search(f"{fields.get('type')} {said}"):
        sizes = (fields.get(key) for key in ("n_prompt_tokens", "n_ctx"))
        return ContextFull(*(size if isinstance(size, int) else None for size in sizes))
    if status in _BY_STATUS:
        code, message = _BY_STATUS[status]
        return FitroomError(code, message, Fix.RETRY if status in (429, 503) else None, said)
    cause = said.rstrip(".") or f"status {status}"
    return FitroomError("server_error", f"The server could not answer: {cause}.", Fix.RETRY)
