import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled
from fitroom.net.http import session
from fitroom.net.sockets import InterruptibleAdapter


@contextmanager
def falling_silent(sent, cancel):
    """A server that sends this much, has the user cancel, and then never closes its end."""
    finished = threading.Event()

    def serve():
        with listener.accept()[0] as connection, suppress(ConnectionError):
            connection.recv(4096)
            connection.sendall(sent)
            cancel.request()
            finished.wait()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := threading.Thread(target=serve)).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            finished.set()
            server.join()


@pytest.mark.parametrize("wakes", [True, False], ids=["posix", "windows"])
@pytest.mark.parametrize("sent", [b"", b"HTTP/1.0 200 OK\r\n\r\nhalf a body"], ids=["head", "body"])
def test_cancelling_interrupts_a_request_that_is_waiting(sent, wakes, monkeypatch):
    if not wakes:
        monkeypatch.setattr(InterruptibleAdapter, "interrupt", lambda self: None)
    cancel = Cancel()
    with (
        falling_silent(sent, cancel) as address,
        pytest.raises(Cancelled),
        session(cancel, direct=True) as client,
    ):
        client.get(f"http://{address}", timeout=3600)


def test_cancelling_interrupts_a_connection_that_is_being_made():
    cancel = Cancel()
    with (
        falling_silent(b"", cancel) as address,
        pytest.raises(Cancelled),
        session(cancel) as client,
    ):
        client.get(f"https://{address}", timeout=3600)
