"""What the gateway needs from whoever holds the models. It can be imported without aiohttp."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from fitroom.core.server import Endpoint, Launch

MAX_BODY_BYTES = 100_000_000
MAX_REQUESTS = 256  # waiting or being answered
CONTROL_PATH = "/fitroom/"


@dataclass(frozen=True)
class ListedModel:
    id: str
    title: str
    state: str  # a phase, or "unloaded"
    embeds: bool
    size_bytes: int
    context: int | None = None  # while it is loaded


@dataclass(frozen=True)
class Grant:
    model_id: str
    endpoint: Endpoint  # the engine's private one


class Turn(Protocol):
    """A request's place in the queue. Once granted, its model stays loaded until it is closed."""

    @property
    def granted(self) -> "Future[Grant]": ...

    def close(self) -> None: ...


class Models(Protocol):
    """A model's id of None means the current model. Only the last three may block."""

    def queue(self, model_id: str | None) -> Turn: ...

    def awake(self, model_id: str | None) -> Grant | None:
        """For a look that neither loads the model nor keeps it loaded."""

    def launch_of(self, model_id: str | None) -> Launch | None: ...

    def is_loading(self) -> bool: ...

    def identify(self, name: str) -> ListedModel | None: ...

    def listing(self) -> list[ListedModel]: ...

    def control(self, command: str, body: bytes) -> bytes:
        """For the other Fitrooms of this data folder."""
