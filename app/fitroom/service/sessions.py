"""The service's clients, and the model that each has chosen."""

import secrets
from dataclasses import dataclass, field

from fitroom.core.caller import Caller
from fitroom.core.options import LaunchOptions
from fitroom.core.server import Phase
from fitroom.launch.prepare import Fetched
from fitroom.launch.server_settings import Overrides
from fitroom.service.protocol import Listen, Role
from fitroom.service.runner import EngineRunner
from fitroom.service.scheduler import ScheduledModel, Stage

_PHASES = {
    Stage.LOADING: Phase.STARTING,
    Stage.READY: Phase.READY,
    Stage.SLEEPING: Phase.SLEEPING,
    Stage.PAUSED: Phase.PAUSED,
}
# By what comes after the stop. A model that falls asleep takes requests all the while.
_WHILE_STOPPING = {Stage.SLEEPING: Phase.READY, Stage.LOADING: Phase.STARTING}


@dataclass(eq=False)
class ServedModel(ScheduledModel[EngineRunner]):
    """A model with one set of options, and what the service knows of it beyond scheduling."""

    # The key with which Fitroom's own clients reach it on the private port.
    token: str = field(default_factory=secrets.token_urlsafe, repr=False)
    is_shared: bool = False  # Whoever names the model without options may get this one.
    successor: "ServedModel | None" = None  # The start with other options that has replaced it.
    is_asleep: bool = False  # It stays true while the model wakes.
    has_been_ready: bool = False
    holds: int = 0

    @property
    def id(self) -> str:
        return self.runner.id

    @property
    def latest(self) -> "ServedModel":
        return self.successor.latest if self.successor else self

    @property
    def is_up(self) -> bool:
        return self.stage is not Stage.UNLOADED

    @property
    def phase(self) -> Phase:
        """Return its stage as a user sees it."""
        if self.stage is Stage.STOPPING:
            return _WHILE_STOPPING.get(self.stage_when_stopped, Phase.STOPPING)
        if self.is_asleep and not self.failure and self.stage is not Stage.READY:
            return Phase.SLEEPING
        if self.stage is Stage.READY and self.runner.figures.activity.sleeping:
            return Phase.SLEEPING  # Ollama unloads a model by itself, and loads it for a request.
        return _PHASES.get(self.stage, Phase.FAILED if self.failure else Phase.STOPPED)

    @property
    def has_own_address(self) -> bool:
        return self.runner.fetched.traits.has_own_address

    def is_same_start(self, fetched: Fetched, caller: Caller) -> bool:
        """Return whether loading `fetched` for this caller would give the same engine."""
        own = self.runner.fetched
        own_caller = self.runner.caller
        if fetched.model.ref != own.model.ref:
            return False
        if not caller.engine_variables.items() <= own_caller.engine_variables.items():
            return False
        if fetched.request.options.get("raw_flags") and caller.folder != own_caller.folder:
            return False  # The flags may hold relative paths.
        if fetched.resolved and self._resolved:
            return fetched.resolved == self._resolved
        return fetched.request == own.request

    @property
    def _resolved(self) -> tuple[str, LaunchOptions] | None:
        if self.runner.fetched.resolved is None and self.launch and self.is_up:
            return self.launch.engine.name, self.launch.options
        return self.runner.fetched.resolved


@dataclass(eq=False)
class Selection:
    """What the name `fitroom` means. All clients share one, but for a `serve` that runs apart."""

    chosen: ServedModel | None = None
    chooser: "Session | None" = None  # Who ran it, for as long as they are there.
    attempts: list[ServedModel] = field(default_factory=list)  # They are chosen once they load.
    failed: ServedModel | None = None  # The latest of those, if it did not load.

    @property
    def shown(self) -> ServedModel | None:
        """Return the model whose state the window shows."""
        if self.attempts and self.attempts[-1].has_engine:
            return self.attempts[-1]
        if self.failed and self.failed.failure and not (self.chosen and self.chosen.is_up):
            return self.failed
        return self.chosen

    @property
    def is_free(self) -> bool:
        """Return whether nobody is left who wanted the chosen model."""
        return self.chosen is None or not self.chosen.owners


@dataclass(eq=False)
class Session:
    """One client, or what a client has left running in the background. It owns what it loaded."""

    selection: Selection
    listen: Listen | None = None  # Its latest call of that kind.
    is_serving: bool = False  # That call has been carried out.
    was_stopped: bool = False

    @property
    def role(self) -> Role:
        return self.listen.role if self.listen else Role.CLIENT

    @property
    def overrides(self) -> Overrides:
        return self.listen.overrides if self.listen else Overrides()
