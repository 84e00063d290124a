"""Requests to another program's JSON API, with a size limit and errors worded for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import requests

from fitroom.core import units
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.net.http import is_loopback, session
from fitroom.net.retry import asked_wait_s, status_words

T = TypeVar("T")
MAX_ANSWER_BYTES = 64_000_000  # Ollama describes a model with its whole vocabulary
_CONNECT_S = 5
_CODES = {
    **dict.fromkeys((401, 403), "unauthorized"),
    **dict.fromkeys((404, 405, 501), "not_found"),
    429: "rate_limited",
}


@dataclass(frozen=True)
class JsonApi:
    url: str
    who: str  # how a message starts: "Ollama", "The server"
    key: str = field(default="", repr=False)
    timeout_s: float = 20

    def fetch(self, route: str, cancel: Cancel, method: str = "GET", **options: Any) -> bytes:
        """Send a request and return the whole body. `options` are passed to `requests`."""
        return b"".join(self._pieces(method, route, cancel, options))

    def get(self, route: str, kind: type[T], cancel: Cancel) -> T:
        return self.decode(self.fetch(route, cancel), kind)

    def post(self, route: str, body: object, kind: type[T], cancel: Cancel) -> T:
        return self.decode(self.fetch(route, cancel, "POST", json=body), kind)

    def stream(self, route: str, body: object, kind: type[T], cancel: Cancel) -> Iterator[T]:
        """POST the body, and yield the JSON value on each line of the response."""
        with self._answer("POST", route, cancel, {"json": body}) as response:
            unfinished = b""
            for piece in response.iter_content(None):
                *lines, unfinished = (unfinished + piece).split(b"\n")
                self._check_size(len(unfinished))
                yield from (self.decode(line, kind) for line in lines if line.strip())
            if unfinished.strip():
                yield self.decode(unfinished, kind)

    def decode(self, body: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=kind, strict=False)
        except (ValueError, RecursionError) as error:
            message = f"{self.who} at {self.url} answers, but not in the protocol expected of it."
            raise FitroomError("bad_response", message) from error

    def _pieces(self, method: str, route: str, cancel: Cancel, options: Any) -> Iterator[bytes]:
        size_bytes = 0
        with self._answer(method, route, cancel, options) as response:
            for piece in response.iter_content(1 << 16):
                size_bytes += len(piece)
                self._check_size(size_bytes)
                yield piece

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > MAX_ANSWER_BYTES:
            limit = units.file_size(MAX_ANSWER_BYTES)
            raise FitroomError("bad_response", f"{self.who} at {self.url} sent more than {limit}.")

    @contextmanager
    def _answer(
        self, method: str, route: str, cancel: Cancel, options: Any
    ) -> Iterator[requests.Response]:
        try:
            with (
                session(cancel, direct=is_loopback(self.url)) as client,
                client.request(
                    method,
                    self.url + route,
                    headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                    timeout=(min(_CONNECT_S, self.timeout_s), self.timeout_s),
                    stream=True,
                    allow_redirects=False,  # the key goes only where the user was told
                    **options,
                ) as response,
            ):
                if response.status_code >= 300:
                    raise self._refusal(response)
                yield response
        except requests.Timeout as error:
            message = f"{self.who} at {self.url} did not answer in time."
            raise FitroomError("timeout", message, Fix.RETRY) from error
        except requests.RequestException as error:
            secure = isinstance(error, requests.exceptions.SSLError)
            cause = "has no certificate that can be trusted" if secure else "cannot be reached"
            message = f"{self.who} at {self.url} {cause}."
            raise FitroomError("unreachable", message, Fix.RETRY) from error

    def _refusal(self, response: requests.Response) -> FitroomError:
        status = response.status_code
        who = f"{self.who} at {self.url}"
        words = status_words(who, status, bool(self.key), asked_wait_s(response))
        if status < 400:
            location = response.headers.get("Location", "another address")
            words = f"{who} has moved to {location[:200]}"
        detail = _error_message(next(response.iter_content(4096), b""))
        if self.key:
            detail = detail.replace(self.key, "[key]")
        return FitroomError(_CODES.get(status, "server_error"), f"{words}.", detail=detail[:600])


def _error_message(body: bytes) -> str:
    try:
        error = msgspec.json.decode(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error).strip()
    except (ValueError, TypeError, KeyError, RecursionError):
        return ""
