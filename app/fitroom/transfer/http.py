"""HTTP sessions that a cancel token can interrupt."""

import ipaddress
import socket
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import requests
import truststore
from requests.adapters import HTTPAdapter

from fitroom import __version__
from fitroom.domain.cancel import Cancel

truststore.inject_into_ssl()  # a company's own root certificates live in the system's store


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _InterruptibleAdapter(HTTPAdapter):
    """Remembers its sockets, because closing a response from another thread blocks."""

    def __init__(self, cancel: Cancel) -> None:
        super().__init__()
        self._cancel = cancel
        self._sockets: list[weakref.ref[socket.socket]] = []

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        if "ConnectionCls" not in vars(pool):
            remember = self._remember

            class Remembered(pool.ConnectionCls):  # type: ignore[misc]
                def connect(self) -> None:
                    super().connect()
                    remember(self.sock)

            pool.ConnectionCls = Remembered
        return pool

    def _remember(self, connected: socket.socket) -> None:
        self._sockets = [ref for ref in self._sockets if ref()] + [weakref.ref(connected)]
        if self._cancel.requested:
            self.interrupt()

    def interrupt(self) -> None:
        for ref in self._sockets:
            if connected := ref():
                with suppress(OSError, TypeError):  # closed already, or TLS inside TLS
                    socket.socket.shutdown(connected, socket.SHUT_RDWR)


@contextmanager
def session(cancel: Cancel, direct: bool = False) -> Iterator[requests.Session]:
    """A session whose requests end with Cancelled as soon as that is requested.

    Ask for `direct` to reach an engine on this computer, which a configured proxy would capture.
    """
    adapter = _InterruptibleAdapter(cancel)
    with requests.Session() as client, cancel.calling(adapter.interrupt):
        client.trust_env = not direct
        client.headers["User-Agent"] = f"fitroom/{__version__}"
        client.mount("http://", adapter)
        client.mount("https://", adapter)
        try:
            yield client
        except Exception:
            cancel.check()
            raise
        cancel.check()  # a socket that was shut down can look like the end of the body
