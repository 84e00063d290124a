"""The one wording of what an HTTP status says."""

from fitroom.domain import units

_CAUSES = {
    401: "refused the API key",
    403: "does not allow that with this API key",
    404: "has no such model or address",
    408: "waited too long for the request",
    413: "does not accept a message this large",
    429: "is limiting requests",
    503: "is loading or busy",
}


def status_words(who: str, status: int, has_key: bool = True, wait_s: float | None = None) -> str:
    """A sentence without its last full stop. With `wait_s`, it says when to try again."""
    otherwise = "failed" if status >= 500 else "refused the request"
    cause = "needs an API key" if status in (401, 403) and not has_key else _CAUSES.get(status)
    words = f"{who} {cause or otherwise} ({status})"
    if wait_s is None or status not in (429, 503):
        return words
    return f"{words}. Try again {f'in {units.duration(wait_s)}' if wait_s else 'soon'}"
