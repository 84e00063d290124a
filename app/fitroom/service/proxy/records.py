"""The figures of one request, picked from the two ends of its answer. No text is kept."""

import re
import time

from fitroom.core.server import RequestRecord

_END_BYTES = 2048
# Inside a JSON string the second quote would be escaped, so an answer cannot pose as a figure.
_FIGURE = re.compile(rb'"(\w{1,30}_(?:n|tokens|per_second))": ?(\d{1,12}(?:\.\d+)?)')


class Recorder:
    def __init__(self, user_agent: str, route: str) -> None:
        client = next(iter(user_agent.split()), "unknown")
        self._client = _printable(client)
        self._route = _printable(route)
        self.model = ""
        self.error = ""
        self.unknown_model = ""
        self.refused_origin = ""
        self._asked_at = time.monotonic()
        self._first_at = 0.0
        self._start = b""
        self._end = b""

    def see(self, chunk: bytes) -> None:
        if not self._first_at:
            self._first_at = time.monotonic()
            self._start = chunk[:_END_BYTES]
        self._end = (self._end + chunk[-_END_BYTES:])[-_END_BYTES:]

    def record(self, status: int) -> RequestRecord:
        found = {k.decode(): float(v) for k, v in _FIGURE.findall(self._start + b" " + self._end)}

        def first(*names: str) -> int | None:
            return next((int(found[name]) for name in names if name in found), None)

        now = time.monotonic()
        written = first("predicted_n", "completion_tokens", "output_tokens")
        tps = found.get("predicted_per_second")
        streamed_s = now - self._first_at
        if tps is None and written and self._start.startswith((b"data:", b"event:")):
            tps = (written - 1) / streamed_s if streamed_s else None
        return RequestRecord(
            at=time.time(),
            client=self._client,
            route=self._route,
            model=self.model,
            status=status,
            seconds=now - self._asked_at,
            read_tokens=first("prompt_n", "prompt_tokens", "input_tokens"),
            reused_tokens=first("cache_n", "cache_read_input_tokens"),
            written_tokens=written,
            decode_tps=tps if (written or 0) > 1 else None,
            error=self.error,
            unknown_model=self.unknown_model,
            refused_origin=self.refused_origin,
        )


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text[:60]))
