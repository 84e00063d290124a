"""An installed engine, and what it can do."""

from dataclasses import dataclass
from enum import StrEnum

from fitroom.domain.machine import Gpu


class Kind(StrEnum):
    LLAMA_CPP = "llama.cpp"
    OLLAMA = "ollama"
    VLLM = "vllm"
    REMOTE = "remote"


@dataclass(frozen=True)
class Capabilities:
    """`Capabilities()` is a current official build: what we plan for before one is installed."""

    build: int | None = None
    mtp: bool = True
    expert_cache: bool = True
    rpc: bool = True
    vectorised: bool = True  # has AVX2, AVX-512 or NEON kernels
    gpus: tuple[Gpu, ...] | None = None  # from its device list; None before there is one
    flags: frozenset[str] | None = None  # each spelling in its help, less the removed ones
    vector: tuple[str, ...] = ()  # the instructions that it uses on this processor

    def offers(self, flag: str) -> bool:
        return self.flags is None or flag in self.flags


@dataclass(frozen=True)
class Engine:
    name: str  # what `--engine` takes
    server: tuple[str, ...]  # the command that starts its server
    capabilities: Capabilities
    fit_params: tuple[str, ...] | None = None  # the command for its own memory accounting
    notes: tuple[str, ...] = ()  # what the user should know, such as why it is slow
    kind: Kind = Kind.LLAMA_CPP
    rpc_server: tuple[str, ...] | None = None  # the command that lends this computer's memory
    url: str | None = None  # of an engine that is running already
    dialect: str = "llama.cpp"  # how that one spells OpenAI's protocol
