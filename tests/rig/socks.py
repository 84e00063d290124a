"""A SOCKS5 proxy on loopback that knows a few made-up host names, and reaches nothing else."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class SocksProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, ports):
        """`ports` maps each host that it serves to a port on loopback; None keeps the one asked."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.ports, self.asked = ports, []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        read, client = self.rfile.read, self.connection
        read(read(2)[1])  # the ways to log in, of which none is needed
        client.sendall(b"\x05\x00")
        host = read(read(1)[0]).decode() if read(4)[3] == 3 else socket.inet_ntoa(read(4))
        port = int.from_bytes(read(2))
        self.server.asked.append(host)
        address = ("127.0.0.1", self.server.ports[host] or port)
        with socket.create_connection(address) as server, suppress(ConnectionError):
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if ready is client else client).sendall(data)
