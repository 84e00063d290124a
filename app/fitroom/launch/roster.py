"""Which models are loaded, and which requests use them or wait for them."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from fitroom.core.errors import FitroomError
from fitroom.core.feed import Feed
from fitroom.core.server import Launch, LoadedModel, Phase
from fitroom.core.task import Progress, Task
from fitroom.launch.server import ServerKeeper
from fitroom.service.model_names import ModelNames
from fitroom.service.proxy.interface import Grant

_POLL_S = 0.02


@dataclass(eq=False)
class Resident:
    """A keeper, and what the pool knows about the use of its model."""

    keeper: ServerKeeper
    holds: int = 0  # while there are any, new requests wait
    used_at: float = field(default_factory=time.monotonic)
    loaded_at: float = 0.0
    pinned_ref: str | None = None  # so that a pin never passes to the keeper's next model

    @property
    def launch(self) -> Launch | None:
        state = self.keeper.state.value
        is_down = state.phase in (Phase.STOPPED, Phase.FAILED) or self.keeper.is_mirror
        return None if is_down else state.launch

    @property
    def is_pinned(self) -> bool:
        launch = self.launch
        return launch is not None and launch.model.ref == self.pinned_ref

    @property
    def holds_memory(self) -> bool:
        return self.keeper.takes_memory and not self.keeper.needs_waking

    @property
    def embeds(self) -> bool:
        launch = self.launch
        return bool(launch and launch.shape and launch.shape.purpose != "chat")


@dataclass(eq=False)
class Ticket:
    model_id: str | None
    on_close: Callable[["Ticket"], None]
    granted: "Future[Grant]" = field(default_factory=Future)
    resident: Resident | None = None

    def refuse(self, error: FitroomError) -> None:
        message = " ".join((error.message, *error.detail.splitlines()[-1:]))
        with suppress(InvalidStateError):  # its client has hung up
            self.granted.set_exception(FitroomError(error.code, message, error.fix))

    def close(self) -> None:
        self.on_close(self)


class Roster:
    def __init__(self, main: ServerKeeper, names: ModelNames) -> None:
        self.loaded: Feed[tuple[LoadedModel, ...]] = Feed(())
        self.has_work = threading.Event()  # a request waits for what only a load can give
        self.is_pausing = False  # for a measurement; new requests wait
        self.residents: tuple[Resident, ...] = ()
        self._names = names
        self._lock = threading.RLock()
        self._tickets: list[Ticket] = []
        self.main = self.add(main)

    def add(self, keeper: ServerKeeper) -> Resident:
        with self._lock:
            self.residents += (resident := Resident(keeper),)
        keeper.state.subscribe(lambda _: self.update())
        return resident

    def id_of(self, resident: Resident) -> str | None:
        launch = resident.launch
        return self._names.id_of(launch.model) if launch else None

    def find(self, model_id: str | None) -> Resident | None:
        """None finds the current model. If that has made way, another chat model stands in."""
        loaded = [resident for resident in self.residents if resident.launch]
        if model_id is not None:
            return next((each for each in loaded if self.id_of(each) == model_id), None)
        others = (resident for resident in loaded if not resident.embeds)
        stand_in = max(others, key=lambda resident: resident.used_at, default=None)
        return self.main if self.main in loaded else stand_in

    def queue(self, model_id: str | None) -> Ticket:
        with self._lock:
            ticket = Ticket(model_id, self._close)
            self._tickets.append(ticket)
        self.update()
        return ticket

    def waiting(self) -> list[Ticket]:
        """In the order of their coming."""
        with self._lock:
            return [ticket for ticket in self._tickets if not ticket.granted.done()]

    def requests(self, resident: Resident) -> int:
        with self._lock:
            return sum(ticket.resident is resident for ticket in self._tickets)

    @contextmanager
    def holding(self, residents: Sequence[Resident]) -> Iterator[None]:
        """New requests for them wait until the block ends."""
        self._hold(residents, 1)
        try:
            yield
        finally:
            self._hold(residents, -1)

    @contextmanager
    def drained(self, residents: Sequence[Resident], task: Task) -> Iterator[None]:
        """The same, and the block begins once they have finished their answers."""
        with self.holding(residents):
            while any(map(self.requests, residents)):
                task.report(Progress("Waiting for an answer to finish"))
                task.cancel.sleep(_POLL_S)
            yield

    def update(self) -> None:
        """Grant what can be granted, and publish what has changed."""
        with self._lock:
            for ticket in self.waiting():
                self._grant(ticket)
            if self.waiting():
                self.has_work.set()
            loaded = tuple(filter(None, map(self._describe, self.residents)))
            if loaded != self.loaded.value and not self.main.keeper.is_mirror:
                self.loaded.publish(loaded)

    def _grant(self, ticket: Ticket) -> None:
        resident = self.find(ticket.model_id)
        if resident and not (resident.holds or self.is_pausing):
            endpoint = resident.keeper.private
            model_id = self.id_of(resident)
            if endpoint and model_id:
                ticket.resident = resident
                with suppress(InvalidStateError):
                    ticket.granted.set_result(Grant(model_id, endpoint))

    def _hold(self, residents: Sequence[Resident], change: int) -> None:
        with self._lock:
            for resident in residents:
                resident.holds += change
        self.update()

    def _close(self, ticket: Ticket) -> None:
        with self._lock:
            self._tickets.remove(ticket)
            ticket.granted.cancel()
            if ticket.resident:
                ticket.resident.used_at = time.monotonic()
        self.update()

    def _describe(self, resident: Resident) -> LoadedModel | None:
        state = resident.keeper.state.value
        launch = resident.launch
        if launch is None:
            return None
        return LoadedModel(
            self._names.id_of(launch.model),
            state.phase,
            launch,
            state.pid,
            state.argv,
            is_current=resident is self.find(None),
            pinned=resident.is_pinned,
            requests=self.requests(resident),
        )
