"""A client's end of one connection to the service. The protocol is in service/protocol.py."""

import hmac
import secrets
import socket
import threading
from contextlib import suppress
from typing import Any

from fitroom.core.cancel import Cancel
from fitroom.core.errors import Cancelled, FitroomError, Fix
from fitroom.core.task import Task
from fitroom.net.ports import LOOPBACK
from fitroom.service import protocol
from fitroom.service.address import Address

_POLL_S = 0.1
# Polls are counted, and not seconds, so that a computer that slept has not waited in vain.
_SILENT_POLLS = 300
_CONNECT_S = 5


class ServiceLost(FitroomError):
    def __init__(self) -> None:
        message = "Fitroom's service has ended unexpectedly, and its models with it."
        super().__init__("service_lost", message, Fix.RETRY)


class Connection:
    def __init__(self, address: Address, cancel: Cancel) -> None:
        """Raise ServiceLost if the service is not at this address."""
        self._address = address
        self._unread = bytearray()
        self._sending = threading.Lock()
        try:
            self._socket = socket.create_connection((LOOPBACK, address.port), _CONNECT_S)
        except OSError:
            raise ServiceLost from None
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.version = self._shake_hands(cancel)
        except BaseException:
            self.close()
            raise

    def begin(self, command: protocol.Command, session: str = "") -> None:
        self.send(protocol.Call(self._address.key, session, protocol.to_plain(command)))

    def send(self, message: protocol.Message) -> None:
        """A failure shows when the reply is read."""
        with self._sending, suppress(OSError):
            self._socket.sendall(protocol.encode(message))

    def receive(self, cancel: Cancel | None) -> protocol.FromService:
        """Return the next message. Without `cancel`, wait for as long as the connection lasts."""
        message: protocol.FromService = protocol.decode(self._line(cancel), protocol.FromService)
        return message

    def outcome(self, task: Task) -> protocol.Done | protocol.Failed:
        """Pass progress, notices and questions on to the task, until the call has a result."""
        while True:
            message = self.receive(task.cancel)
            if isinstance(message, protocol.Done | protocol.Failed):
                return message
            if isinstance(message, protocol.Reported):
                task.report(message.progress)
            elif isinstance(message, protocol.Told):
                task.tell(message.notice)
            elif isinstance(message, protocol.Asked):
                self._answer(message, task)

    def result(self, task: Task) -> Any:
        outcome = self.outcome(task)
        if isinstance(outcome, protocol.Failed):
            raise outcome.error
        return outcome.value

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _shake_hands(self, cancel: Cancel) -> str:
        nonce = secrets.token_hex()
        self.send(protocol.Challenge(nonce))
        try:
            greeting: protocol.Greeting = protocol.decode(self._line(cancel), protocol.Greeting)
        except ValueError:
            raise ServiceLost from None
        expected = protocol.proof_of(self._address.key, nonce)
        if not hmac.compare_digest(greeting.proof.encode(), expected.encode()):
            raise ServiceLost
        return greeting.version

    def _answer(self, asked: protocol.Asked, task: Task) -> None:
        try:
            self.send(protocol.Answered(task.ask(asked.question)))
        except Cancelled:
            raise
        except FitroomError as refusal:
            self.send(protocol.Answered(None, refusal))

    def _line(self, cancel: Cancel | None) -> bytes:
        silent_polls = 0
        while b"\n" not in self._unread:
            if cancel:
                cancel.check()
            try:
                self._socket.settimeout(_POLL_S if cancel else None)
                chunk = self._socket.recv(1 << 16)
            except TimeoutError:
                silent_polls += 1
                if silent_polls == _SILENT_POLLS:
                    raise self._not_answering() from None
                continue
            except OSError:
                raise ServiceLost from None
            if not chunk or len(self._unread) > protocol.MAX_LINE_BYTES:
                raise ServiceLost
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return bytes(line)

    def _not_answering(self) -> FitroomError:
        message = f"Fitroom's service does not answer. End its process, {self._address.pid}."
        return FitroomError("unreachable", message, Fix.RETRY)
