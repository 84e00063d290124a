"""A file on a hub, read by HTTP range."""

import re
from collections.abc import Iterator
from dataclasses import replace

import requests

from fitroom.domain.task import Progress, Task
from fitroom.transfer.download import Source, check_status
from fitroom.transfer.retry import RetryableError, RetryPolicy, host_of, retry

# Brief, because a table is waiting, and its rows can be approximate meanwhile.
_RETRY_POLICY = RetryPolicy(waits_s=(0.2, 1), tries_unanswered=2, longest_wait_s=5, stall_s=15)
_CHUNK_BYTES = 64 * 1024
_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,20})-[0-9]{1,20}/([0-9]{1,20}|\*)")


class RemoteFile:
    def __init__(self, client: requests.Session, source: Source, task: Task) -> None:
        self.name = source.label
        self.size_bytes = source.size_bytes
        self._client, self._source, self._task = client, source, task
        self._redirected: Source | None = None
        self._response: requests.Response | None = None
        # From a server that ignores ranges: the body's chunks, and those that have been read.
        self._whole_body: Iterator[bytes] | None = None
        self._received = bytearray()

    def close(self) -> None:
        if self._response is not None:
            self._response.close()

    def read(self, offset: int, length: int) -> bytes:
        def attempt() -> bytes:
            try:
                return self._read(offset, length)
            except Exception:
                self._redirected = self._whole_body = None  # a signed address may have expired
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
            if (told := response.headers.get("Content-Length", "")).isdecimal():
                self.size_bytes = int(told)
            self._whole_body, self._received = response.iter_content(_CHUNK_BYTES), bytearray()
        _fill(self._received, self._whole_body, offset + length)
        return bytes(self._received[offset : offset + length])

    def _request(self, offset: int, length: int) -> requests.Response:
        self.close()
        source = self._redirected or self._source
        wanted = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        response = self._response = self._client.get(
            source.url,
            headers={**source.headers, **wanted},
            stream=True,
            timeout=_RETRY_POLICY.timeout,
        )
        if self._redirected and response.status_code in (401, 403, 404, 410):
            raise RetryableError(
                "server_error", f"{host_of(source.url)} answered {response.status_code}"
            )
        if response.status_code != 416:
            check_status(response, source)
        if response.history:
            # Only the hub's own address counts against its rate limit. The token follows no
            # further than requests itself let it.
            sent = {k: v for k, v in source.headers.items() if k in response.request.headers}
            self._redirected = replace(source, url=response.url, headers=sent)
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
        _fill(body, response.iter_content(_CHUNK_BYTES), length + 1)  # to its end, to keep alive
        if len(body) < length and offset + len(body) < (self.size_bytes or 0):
            raise RetryableError("connection_lost", f"The connection to {host} broke")
        return bytes(body[:length])


def _fill(body: bytearray, chunks: Iterator[bytes], length: int) -> None:
    while len(body) < length and (chunk := next(chunks, b"")):
        body += chunk
