"""What the proxy needs from the rest of the service. All of it runs on the event loop."""

from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from fitroom.core.server import Endpoint, Launch, RequestRecord
from fitroom.service.proxy.access import Access

MAX_BODY_BYTES = 100_000_000
MAX_REQUESTS = 256  # On one port, waiting or being answered.


@dataclass(frozen=True)
class ListedModel:
    id: str
    title: str
    state: str  # A phase, or "unloaded".
    embeds: bool
    size_bytes: int
    context: int | None = None  # While it is loaded.


@dataclass(frozen=True)
class Grant:
    model_id: str
    endpoint: Endpoint  # The engine's private one.
    is_in_the_way: Callable[[], bool] = lambda: False  # Others wait for this answer to end.


class Models(Protocol):
    """The models that one sender may use. An id of None means the chosen model."""

    def turn(self, model_id: str | None) -> AbstractAsyncContextManager[Grant]:
        """Wait until the model is ready, and keep it loaded for the block."""

    def awake(self, model_id: str | None) -> Grant | None:
        """Return the engine for a request that neither loads the model nor keeps it loaded."""

    def launch_of(self, model_id: str | None) -> Launch | None: ...

    def is_loading(self) -> bool: ...

    async def identify(self, name: str, for_vectors: bool = False) -> ListedModel | None:
        """Return the model of this name, or None for the chosen one. Raise if there is none."""

    async def listing(self) -> list[ListedModel]: ...

    def record(self, record: RequestRecord) -> None: ...


class Gate(Protocol):
    """One port's rules."""

    @property
    def access(self) -> Access: ...

    def admit(self, headers: Mapping[str, str]) -> tuple[Models, bool]:
        """Return the sender's models, and whether it has a key for them."""
