"""A file on a hub, read by HTTP range."""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import requests

from fitroom.core.task import Progress, Task
from fitroom.net.download import Source, check_status
from fitroom.net.retry import RetryableError, RetryPolicy, host_of, network_failure, retry

T = TypeVar("T")
# The waits are short, because a table on screen is waiting, and can show approximate rows.
_RETRY_POLICY = RetryPolicy(waits_s=(0.2, 1), tries_unanswered=2, longest_wait_s=5, stall_s=15)
_MAX_REDIRECTS = 5
_CHUNK_BYTES = 64 * 1024
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,20})-[0-9]{1,20}/([0-9]{1,20}|\*)")


class RemoteFile:
    def __init__(self, client: requests.Session, source: Source, task: Task) -> None:
        self.name = source.label
        self.size_bytes = source.size_bytes
        self._client = client
        self._source = source
        self._task = task
        self._address: str | None = None  # the signed one, where the hub gives one
        self._response: requests.Response | None = None
        # From a server that ignores ranges: the body's chunks, and those that have been read.
        self._whole_body: Iterator[bytes] | None = None
        self._received = bytearray()
        self._address = self._retry(self._resolve)

    def close(self) -> None:
        if self._response is not None:
            self._response.close()

    def read(self, offset: int, length: int) -> bytes:
        return self._retry(lambda: self._read(offset, length))

    def _retry(self, work: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return work()
            except Exception:
                self._address = None  # a signed address may have expired
                self._whole_body = None
                raise

        def waiting(sentence: str) -> None:
            self._task.report(Progress(sentence))

        return retry(attempt, self._source.url, self._task, _RETRY_POLICY, waiting)

    def _read(self, offset: int, length: int) -> bytes:
        if self._whole_body is None:
            response = self._request(offset, length)
            if response.status_code == 416:
                return b""
            if response.status_code == 206:
                return self._range(response, offset, length)
            if "text/html" in response.headers.get("Content-Type", ""):
                raise RetryableError(
                    "offline", f"{host_of(response.url)} sent a web page, not the file"
                )
            told = response.headers.get("Content-Length", "")
            if told.isdecimal():
                self.size_bytes = int(told)
            self._whole_body = response.iter_content(_CHUNK_BYTES)
            self._received = bytearray()
        _fill(self._received, self._whole_body, offset + length)
        return bytes(self._received[offset : offset + length])

    def _resolve(self) -> str:
        """Follow the hub's redirects, and return the signed address if there is one.

        The request has no range, or the signature would be valid for that range alone. Only the
        hub's own address counts against its rate limit, so it is asked once.
        """
        source = self._source
        url = self._source.url
        for _ in range(_MAX_REDIRECTS):
            response = self._client.head(url, headers=source.headers, timeout=_RETRY_POLICY.timeout)
            if response.status_code in (401, 429):
                check_status(response, source)
            if response.next is None:
                break
            url = response.next.url or ""
            if host_of(url) != host_of(source.url):
                return url
        return source.url

    def _request(self, offset: int, length: int) -> requests.Response:
        self.close()
        source = self._source
        url = self._address or self._resolve()
        self._address = url
        is_signed = url != source.url
        headers = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        if not is_signed:
            headers.update(source.headers)
        request = self._client.prepare_request(requests.Request("GET", url, headers))
        if is_signed:
            request.url = url  # exactly as it was signed, without requests' re-quoting
        options = self._client.merge_environment_settings(url, {}, True, None, None)
        response = self._client.send(request, timeout=_RETRY_POLICY.timeout, **options)
        self._response = response
        if is_signed and response.status_code in (401, 403, 404, 410):
            raise RetryableError("server_error", f"{host_of(url)} answered {response.status_code}")
        if response.status_code != 416:
            check_status(response, source)
        return response

    def _range(self, response: requests.Response, offset: int, length: int) -> bytes:
        host = host_of(response.url)
        span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if span is None or int(span[1]) != offset:
            raise RetryableError(
                "server_error", f"{host} sent another part of the file than was asked"
            )
        if span[2] != "*":
            self.size_bytes = int(span[2])
        body = bytearray()
        # Ask for one byte more, so that the body is read to its end and the connection is reused.
        _fill(body, response.iter_content(_CHUNK_BYTES), length + 1)
        if len(body) < length and offset + len(body) < (self.size_bytes or 0):
            raise network_failure("lost", host)
        return bytes(body[:length])


def _fill(body: bytearray, chunks: Iterator[bytes], length: int) -> None:
    while len(body) < length:
        chunk = next(chunks, b"")
        if not chunk:
            return
        body += chunk
