"""HTTP connections that a cancel token can interrupt, on every operating system.

Shutting a socket down wakes its reader at once on Linux and macOS. On Windows it does not, and
there Python sees Ctrl-C only between waits, so every wait is also cut into short ones.
"""

import io
import socket
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from http.client import HTTPResponse
from typing import Any, TypeVar

from requests.adapters import HTTPAdapter

from fitroom.core.cancel import Cancel

T = TypeVar("T")
_POLL_S = 0.1


class InterruptibleAdapter(HTTPAdapter):
    """Remembers its sockets, because closing a response from another thread blocks."""

    def __init__(self, cancel: Cancel, nearby: bool) -> None:
        """`nearby` means that the server accepts or refuses a connection at once."""
        super().__init__()
        self._cancel = cancel
        self._nearby = nearby
        self._sockets: list[weakref.ref[socket.socket]] = []

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        if "ConnectionCls" not in vars(pool):
            cancel = self._cancel
            nearby = self._nearby
            remember = self._remember

            class Response(HTTPResponse):
                def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
                    super().__init__(sock, *args, **kwargs)
                    self.fp = io.BufferedReader(_Reader(sock, self.fp, cancel))

            class Connection(pool.ConnectionCls):  # type: ignore[misc]
                response_class = Response

                def connect(self) -> None:
                    if nearby:
                        super().connect()
                    else:
                        # A DNS look-up blocks, and cannot be interrupted.
                        run_in_thread(super().connect, cancel, self.close)
                    remember(self.sock)

            pool.ConnectionCls = Connection
        return pool

    def interrupt(self) -> None:
        """Shut down every open socket, which wakes the threads that are reading from them."""
        for ref in self._sockets:
            connected = ref()
            if connected:
                with suppress(OSError, TypeError):  # closed already, or TLS inside TLS
                    socket.socket.shutdown(connected, socket.SHUT_RDWR)

    def _remember(self, connected: socket.socket) -> None:
        self._sockets = [ref for ref in self._sockets if ref()] + [weakref.ref(connected)]
        if self._cancel.requested:
            self.interrupt()


def run_in_thread(
    work: Callable[[], T], cancel: Cancel, abandoned: Callable[[], None] = lambda: None
) -> T:
    """Run uninterruptible `work` on a thread, and wait for its result or for a cancel.

    A cancel raises ConnectionAbortedError. The thread is left to end by itself, and `abandoned`
    is called when it does.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="waiting-for-the-network", daemon=True).start()
    while not wait([outcome], _POLL_S).done:
        if cancel.requested:
            outcome.add_done_callback(lambda _: abandoned())
            raise ConnectionAbortedError
    return outcome.result()


class _Reader(io.RawIOBase):
    """Reads from a socket in short waits, checking for a cancel between them."""

    def __init__(self, sock: socket.socket, usual: io.BufferedReader, cancel: Cancel) -> None:
        """Keep `usual`, the standard reader, because the socket stays open as long as it does."""
        self._socket = sock
        self._usual = usual
        self._cancel = cancel
        self._timeout_s = sock.gettimeout()
        sock.settimeout(_POLL_S)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._usual.fileno()

    def readinto(self, buffer: Any) -> int:
        deadline = time.monotonic() + (self._timeout_s or float("inf"))
        while not self._cancel.requested:
            try:
                return self._socket.recv_into(buffer)
            except TimeoutError as error:
                # Our own short timeout has no errno. One from the operating system has.
                if error.errno or time.monotonic() >= deadline:
                    raise
        raise ConnectionAbortedError

    def close(self) -> None:
        if not self.closed:
            with suppress(OSError):  # after a proxy's answer, the socket goes on to TLS
                self._socket.settimeout(self._timeout_s)
        self._usual.close()
        super().close()
