"""What every kind of engine is told when it starts, and what it offers once it has."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from fitroom.core.errors import FitroomError
from fitroom.core.measurement import DeviceHeld
from fitroom.core.server import Activity, Endpoint
from fitroom.core.task import Task
from fitroom.engines.prompt_folder import PromptFolder, Senders
from fitroom.net.ports import LOOPBACK, http_url, reached_at
from fitroom.process.log import EngineLog
from fitroom.process.supervised import HangLimits

CURRENT_MODEL = "fitroom"  # The name of the model that the user chose.


@dataclass(frozen=True)
class ServeOptions:
    port: int
    api_key: str = field(repr=False)
    host: str = LOOPBACK
    alias: str = CURRENT_MODEL
    sleep_seconds: int = 0  # For an engine with its own address. The scheduler does the rest.
    prompts: PromptFolder | None = None
    senders: Senders = field(default_factory=Senders)  # A prompt of no known sender is not saved.
    extra_flags: tuple[str, ...] = ()
    can_step_down: bool = True  # so a start that is not going as planned may be given up
    log: EngineLog = field(default_factory=EngineLog)  # one log can span several starts
    hang_limits: HangLimits = field(default_factory=HangLimits)
    # llama.cpp calls this once it has loaded, and keeps no trace of the requests that it makes.
    before_use: "Callable[[StartedEngine], None] | None" = None

    @property
    def url(self) -> str:
        return http_url(reached_at(self.host), self.port)


class StartedEngine(Protocol):
    @property
    def endpoint(self) -> Endpoint: ...

    @property
    def pid(self) -> int | None:
        """None for a server that is not ours."""

    @property
    def argv(self) -> tuple[str, ...]: ...

    @property
    def log(self) -> EngineLog: ...

    @property
    def notices(self) -> tuple[str, ...]:
        """What the user should know about the way it was started."""

    def wait_until_ready(self, task: Task) -> None:
        """Report progress until it answers, or raise the diagnosis."""

    def failure(self, task: Task) -> FitroomError | None:
        """Why it can no longer serve. Asked several times a second, so it paces its own checks."""

    def activity(self) -> Activity:
        """Returns at once, and never wakes the engine."""

    def held(self) -> tuple[DeviceHeld, ...]:
        """Its memory on each GPU, by its own account. Returns at once."""

    def stop(self) -> None:
        """Return once its memory and port are free. Safe to repeat."""
