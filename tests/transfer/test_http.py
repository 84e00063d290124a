import socket
import threading
from contextlib import suppress

import pytest

from fitroom.domain.cancel import Cancel
from fitroom.domain.errors import Cancelled
from fitroom.transfer.http import session


@pytest.mark.parametrize("sent", [b"", b"HTTP/1.0 200 OK\r\n\r\nhalf a body"], ids=["head", "body"])
def test_cancelling_interrupts_a_request_that_is_waiting(sent):
    cancel = Cancel()

    def serve():
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(sent)
            cancel.request()
            with suppress(ConnectionResetError):
                connection.recv(1)  # until the client hangs up

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := threading.Thread(target=serve)).start()
        with pytest.raises(Cancelled), session(cancel, direct=True) as client:
            client.get(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=200)
        server.join()
