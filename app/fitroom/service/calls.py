"""The service's end of one call: the handshake, and what is said until the call ends."""

import asyncio
import hmac
from collections.abc import Callable
from contextlib import suppress

from fitroom.core.errors import Cancelled, FitroomError, Fix
from fitroom.core.task import Answer, Progress, Question
from fitroom.service import protocol

_HANDSHAKE_S = 10
# Others may wait for the same model, so a question is not left open for ever.
_QUESTION_S = 120
_MAX_UNSENT_BYTES = 1_000_000


class Call:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.can_answer = False
        self.on_heartbeat: Callable[[], object] = lambda: None
        self.finished: asyncio.Future[protocol.Finish] = asyncio.Future()
        self._reader = reader
        self._writer = writer
        self._answers: asyncio.Queue[protocol.Answered] = asyncio.Queue()

    async def accept(self, key: str, version: str) -> protocol.Call | None:
        """Return what the client asks for, or None if it is not one of ours."""
        with suppress(ValueError, OSError, RecursionError):  # A timeout is an OSError.
            async with asyncio.timeout(_HANDSHAKE_S):
                challenge = protocol.decode(await self._reader.readline(), protocol.Challenge)
                self.send(protocol.Greeting(protocol.proof_of(key, challenge.nonce), version))
                line = await self._reader.readline()
            call: protocol.Call = protocol.decode(line, protocol.Call)
            if hmac.compare_digest(call.key.encode(), key.encode()):
                return call
        return None

    async def listen_until_hang_up(self) -> None:
        with suppress(ValueError, OSError):
            async for line in self._reader:
                message: protocol.FromClient = protocol.decode(line, protocol.FromClient)
                if isinstance(message, protocol.Answered):
                    self._answers.put_nowait(message)
                elif isinstance(message, protocol.Heartbeat):
                    self.on_heartbeat()
                elif not self.finished.done():
                    self.finished.set_result(message)

    async def keep_beating(self) -> None:
        while True:
            await asyncio.sleep(protocol.HEARTBEAT_S)
            self.send_if_reading(protocol.Heartbeat())

    @property
    def is_reading(self) -> bool:
        """Return False if the client has fallen far behind, as one that is suspended does."""
        return self._writer.transport.get_write_buffer_size() < _MAX_UNSENT_BYTES

    def send(self, message: protocol.Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(protocol.encode(message))

    def send_if_reading(self, message: protocol.Message) -> None:
        if self.is_reading:
            self.send(message)

    def close(self) -> None:
        self._writer.close()

    def report(self, progress: Progress) -> None:
        self.send_if_reading(protocol.Reported(progress))

    def tell(self, notice: str) -> None:
        self.send_if_reading(protocol.Told(notice))

    async def ask(self, question: Question) -> Answer:
        self.send(protocol.Asked(question))
        try:
            async with asyncio.timeout(_QUESTION_S):
                reply = await self._answers.get()
        except TimeoutError:
            raise FitroomError(question.code, question.text, Fix.RETRY) from None
        if reply.answer is None:
            raise reply.refusal or Cancelled()
        return reply.answer

    def refuse_questions(self) -> None:
        """The client has gone, so nobody is to wait for its answer."""
        self._answers.put_nowait(protocol.Answered(None))
