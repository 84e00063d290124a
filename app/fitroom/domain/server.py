"""A launch, and the states of the server that runs it."""

from dataclasses import dataclass, field
from enum import StrEnum

from fitroom.domain.engine import Engine
from fitroom.domain.errors import FitroomError
from fitroom.domain.model import Model
from fitroom.domain.plan import Plan
from fitroom.domain.task import Progress
from fitroom.domain.wishes import Wishes


@dataclass(frozen=True)
class Launch:
    model: Model
    wishes: Wishes
    engine: Engine
    plan: Plan


@dataclass(frozen=True)
class Endpoint:
    url: str  # the root, without /v1
    api_key: str = field(repr=False)
    model: str  # the name that requests give
    dialect: str = "llama.cpp"  # or ollama, vllm, openai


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
    notices: tuple[str, ...] = ()
