"""Turns a chat endpoint's error responses into errors for the user."""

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
    """The conversation does not fit in the model's context."""

    def __init__(self, prompt_tokens: int | None, context: int | None) -> None:
        if not (prompt_tokens and context):
            message = "The conversation is longer than the model's context."
        elif prompt_tokens <= context:
            message = f"The conversation has filled the context of {context:,} tokens."
        else:
            message = (
                f"The conversation takes {prompt_tokens:,} tokens, "
                f"and the context holds {context:,}."
            )
        super().__init__("context_full", message)
        self.prompt_tokens = prompt_tokens
        self.context = context


def refusal(endpoint: Endpoint, status: int, error: Any) -> FitroomError:
    """Return the error to show for a refused request.

    `error` is whatever the server sent: an object with a message, or plain text.
    """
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
        fix = Fix.RETRY if status in (429, 503) else None
        return FitroomError(_CODES[status], f"{words}.", fix, said)
    cause = said.rstrip(".") or f"status {status}"
    return FitroomError("server_error", f"The server could not answer: {cause}.", Fix.RETRY)
