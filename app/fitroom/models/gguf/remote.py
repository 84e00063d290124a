"""A file on a hub, read by HTTP range."""

import re
from collections.abc import Iterator, Mapping

import requests

from fitroom.domain.cancel import Cancel
from fitroom.domain.errors import FitroomError, Fix

_TIMEOUT_S = (10, 30)
_PAUSES_S = (0.2, 1.0)  # between attempts
_CHUNK_BYTES = 64 * 1024
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,20})-([0-9]{1,20})/([0-9]{1,20}|\*)")
_GATED = "The hub refuses {}. Accept the model's licence there, and enter your token in Settings."
_REFUSALS = {
    401: ("gated", _GATED, Fix.OPEN_SETTINGS),
    403: ("gated", _GATED, Fix.OPEN_SETTINGS),
    404: ("not_found", "The hub no longer has {}.", None),
    429: (
        "rate_limited",
        "The hub is limiting requests, so {} was not read. Wait a few minutes.",
        Fix.RETRY,
    ),
}


class RemoteFile:
    def __init__(
        self,
        client: requests.Session,
        name: str,
        url: str,
        headers: Mapping[str, str],
        cancel: Cancel,
    ) -> None:
        self.name = name
        self.size_bytes: int | None = None
        self._client = client
        self._url = url
        self._headers = headers
        self._cancel = cancel
        self._redirected: tuple[str, Mapping[str, str]] | None = None
        self._response: requests.Response | None = None
        # From a server that ignores ranges: the body's chunks, and those that have been read.
        self._whole_body: Iterator[bytes] | None = None
        self._received = bytearray()

    def close(self) -> None:
        if self._response is not None:
            self._response.close()

    def read(self, offset: int, length: int) -> bytes:
        pauses_s = iter(_PAUSES_S)
        while True:
            try:
                return self._read(offset, length)
            except requests.RequestException as error:
                self._redirected = self._whole_body = None  # a signed address may have expired
                if (pause_s := next(pauses_s, None)) is None:
                    message = f"Cannot read the header of {self.name}: {_cause(error)}."
                    raise FitroomError("offline", message, Fix.RETRY) from error
                self._cancel.sleep(pause_s)

    def _read(self, offset: int, length: int) -> bytes:
        if self._whole_body is None:
            response = self._request(offset, length)
            if response.status_code == 416:
                return b""
            if response.status_code == 206:
                return self._range(response, offset, length)
            told = response.headers.get("Content-Length", "")
            self.size_bytes = int(told) if told.isdecimal() else None
            self._whole_body, self._received = response.iter_content(_CHUNK_BYTES), bytearray()
        _fill(self._received, self._whole_body, offset + length)
        return bytes(self._received[offset : offset + length])

    def _request(self, offset: int, length: int) -> requests.Response:
        self.close()
        url, headers = self._redirected or (self._url, self._headers)
        wanted = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        response = self._response = self._client.get(
            url, headers={**headers, **wanted}, stream=True, timeout=_TIMEOUT_S
        )
        if response.status_code in _REFUSALS and not self._redirected:
            code, message, fix = _REFUSALS[response.status_code]
            raise FitroomError(code, message.format(self.name), fix)
        if response.status_code != 416:
            response.raise_for_status()
        if response.history:
            # Only the hub's own address counts against its rate limit. The token follows no
            # further than requests itself let it.
            sent = response.request.headers
            self._redirected = (response.url, {k: v for k, v in headers.items() if k in sent})
        return response

    def _range(self, response: requests.Response, offset: int, length: int) -> bytes:
        span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if span is None or int(span[1]) != offset:
            raise requests.exceptions.InvalidHeader
        self.size_bytes = None if span[3] == "*" else int(span[3])
        body = bytearray()
        _fill(body, response.iter_content(_CHUNK_BYTES), length + 1)  # to its end, to keep alive
        if len(body) < length and self.size_bytes and offset + len(body) < self.size_bytes:
            raise requests.exceptions.ChunkedEncodingError
        return bytes(body[:length])


def _fill(body: bytearray, chunks: Iterator[bytes], length: int) -> None:
    while len(body) < length and (chunk := next(chunks, b"")):
        body += chunk


def _cause(error: requests.RequestException) -> str:
    """In our own words: those of requests can quote a signed address."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the hub answered with status {error.response.status_code}"
    if isinstance(error, requests.exceptions.InvalidHeader):
        return "the hub sent another part of the file than was asked for"
    if isinstance(error, requests.Timeout):
        return "the hub did not answer in time"
    return "the hub cannot be reached, or the connection broke"
