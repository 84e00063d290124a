"""A launch, and the states of the server that runs it."""

from dataclasses import dataclass, field
from enum import StrEnum

from fitroom.domain.engine import Engine
from fitroom.domain.errors import FitroomError
from fitroom.domain.machine import Machine
from fitroom.domain.measurement import Timings
from fitroom.domain.model import Model
from fitroom.domain.options import LaunchOptions
from fitroom.domain.plan import Plan
from fitroom.domain.task import Progress


@dataclass(frozen=True)
class Launch:
    model: Model
    options: LaunchOptions
    engine: Engine
    plan: Plan
    machine: Machine | None = None  # as it was when the plan was made
    tuned: frozenset[str] = frozenset()  # the wishes that the tuner chose, and not the user
    plan_without_mtp: Plan | None = None  # what drafting has to beat


@dataclass(frozen=True)
class Endpoint:
    url: str  # the root, without /v1
    api_key: str = field(repr=False)
    model: str  # the name that requests give
    dialect: str = "llama.cpp"  # or ollama, vllm, openai
    api_path: str = "/v1"

    @property
    def api_url(self) -> str:
        return self.url + self.api_path


class Phase(StrEnum):
    STOPPED = "stopped"
    STARTING = "starting"
    READY = "ready"
    SLEEPING = "sleeping"
    STOPPING = "stopping"
    FAILED = "failed"


@dataclass(frozen=True)
class ServerState:
    phase: Phase = Phase.STOPPED
    launch: Launch | None = None
    endpoint: Endpoint | None = None  # while ready or sleeping
    pid: int | None = None
    argv: tuple[str, ...] = ()
    progress: Progress | None = None
    failure: FitroomError | None = None
    notices: tuple[str, ...] = ()  # the latest few, each once, the newest last
    restarts: int = 0  # how often the engine has failed since the user started it
    told: int = 0  # grows with every notice, so that a repeated one is seen to be new


@dataclass(frozen=True)
class Activity:
    """What an engine is doing, whoever asked it to."""

    sleeping: bool = False
    requests: int = 0  # being worked on now
    answered: int = 0  # since it started
    shared: bool = False  # the latest request ran beside another, and so more slowly
    latest: Timings = field(default_factory=Timings)  # of the current request, or the last one
    context_tokens: int | None = None
    tokens: int = 0  # these three add up every finished answer
    draft_tokens: int = 0
    draft_accepted: int = 0
    on_gpu: bool | None = None  # whether any of the model is there; None where it does not say
