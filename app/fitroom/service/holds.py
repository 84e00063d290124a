"""The private port, through which Fitroom's own clients talk to one model and to no other.

A request's key is a token that stands for a model. A hold's token also keeps that model loaded
between the requests of one answer. A hold that has been idle for a while lapses, so that a
suspended client or an unanswered question stops no swap. Its next request gets the same model
again, after a load if need be.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import aiohttp

from fitroom.core.errors import FitroomError
from fitroom.core.server import Endpoint, Launch, RequestRecord
from fitroom.engines.prompt_folder import Sender
from fitroom.net.ports import LOOPBACK, http_url
from fitroom.service.models import Granted, ServedModels
from fitroom.service.ports import grant_if_awake
from fitroom.service.proxy.access import Access, given_key
from fitroom.service.proxy.interface import Grant, ListedModel, Models
from fitroom.service.proxy.site import Site
from fitroom.service.scheduler import QueuedRequest
from fitroom.service.sessions import ServedModel, Session

LAPSE_S = 15


class OneModel:
    """The proxy's view for a token. Whatever a request names, this model answers it."""

    def __init__(self, models: ServedModels, model: ServedModel) -> None:
        self._models = models
        self._model = model

    @asynccontextmanager
    async def turn(self, model_id: str | None) -> AsyncIterator[Grant]:
        await self._models.settled(self._model.id)
        async with self._models.granted(self._model.latest) as request:
            with request.model.runner.sending(Sender.CHAT):
                yield self._grant(request)

    def awake(self, model_id: str | None) -> Grant | None:
        return grant_if_awake(self._model.latest)

    def launch_of(self, model_id: str | None) -> Launch | None:
        return self._model.latest.launch

    def is_loading(self) -> bool:
        return False

    async def identify(self, name: str, for_vectors: bool = False) -> ListedModel | None:
        return None

    async def listing(self) -> list[ListedModel]:
        return []

    def record(self, record: RequestRecord) -> None:
        """Counting a draft's tokens is not a request that the user would look for in the list."""

    def _grant(self, request: Granted) -> Grant:
        runner = request.model.runner
        assert runner.endpoint is not None
        is_in_the_way = partial(self._models.scheduler.is_draining, request.model)
        return Grant(runner.id, runner.endpoint, is_in_the_way)


class Hold(OneModel):
    def __init__(
        self,
        models: ServedModels,
        model: ServedModel,
        session: Session,
        granted: Granted,
        record: Callable[[RequestRecord], None],
        sender: Sender,
    ) -> None:
        super().__init__(models, model)
        self._sender = sender
        self.token = secrets.token_urlsafe()
        self._session = session
        self._granted: Granted | None = granted
        self._record = record
        self._requests = 0
        self._lapse = asyncio.get_running_loop().call_later(LAPSE_S, self._lapse_if_idle)

    def touch(self) -> None:
        """Note that the client is still at work."""
        self._lapse.cancel()
        self._lapse = asyncio.get_running_loop().call_later(LAPSE_S, self._lapse_if_idle)

    def let_go(self) -> None:
        self._lapse.cancel()
        if self._granted:
            self._models.scheduler.finish(self._granted)
            self._granted = None

    def record(self, record: RequestRecord) -> None:
        self._record(record)

    @asynccontextmanager
    async def turn(self, model_id: str | None) -> AsyncIterator[Grant]:
        if self._session.was_stopped:
            raise FitroomError("unavailable", "The server has been stopped.")
        self._requests += 1
        try:
            if self._granted is None:
                await self._hold_again()
            async with self._models.granted(self._model, parent=self._granted) as request:
                with request.model.runner.sending(self._sender):
                    yield self._grant(request)
        finally:
            self._requests -= 1
            self.touch()

    async def _hold_again(self) -> None:
        await self._models.settled(self._model.id)
        self._model = self._model.latest
        async with self._models.granted(self._model, self._session) as first:
            if self._granted is None:
                self._granted = QueuedRequest(first.model, lambda: None, parent=first)
                self._models.scheduler.request(self._granted)

    def _lapse_if_idle(self) -> None:
        if not self._requests:
            self.let_go()


class PrivatePort:
    def __init__(
        self,
        models: ServedModels,
        engines: aiohttp.ClientSession,
        record: Callable[[RequestRecord], None],
    ) -> None:
        self.access = Access(secrets.token_urlsafe(), origins=())
        self._models = models
        self._record = record
        self._holds: dict[str, Hold] = {}
        self._site = Site(self, engines)

    async def open(self) -> None:
        await self._site.listen(LOOPBACK, 0)

    async def close(self) -> None:
        await self._site.close()

    def endpoint_of(self, model: ServedModel, token: str) -> Endpoint | None:
        engine = model.runner.endpoint
        if engine is None or model.has_own_address:
            return engine
        return Endpoint(http_url(LOOPBACK, self._site.port), token, model.id, engine.dialect)

    def admit(self, headers: Mapping[str, str]) -> tuple[Models, bool]:
        token = given_key(headers)
        if token in self._holds:
            return self._holds[token], True
        for model in self._models.all.values():
            if secrets.compare_digest(model.token.encode(), token.encode(errors="replace")):
                return OneModel(self._models, model), True
        raise FitroomError("unauthorized", "That model is no longer loaded.")

    @contextmanager
    def holding(
        self, model: ServedModel, session: Session, granted: Granted, sender: Sender
    ) -> Iterator[Hold]:
        hold = Hold(self._models, model, session, granted, self._record, sender)
        self._holds[hold.token] = hold
        model.holds += 1
        try:
            yield hold
        finally:
            model.holds -= 1
            del self._holds[hold.token]
            hold.let_go()
