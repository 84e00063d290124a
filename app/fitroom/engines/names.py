"""What `--engine` means: with a scheme an address, with a separator a program, or else a name."""

from dataclasses import dataclass, field
from typing import ClassVar

from fitroom.domain.engine import Kind
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class RemoteSettings:
    SECTION: ClassVar[str] = "remotes"
    addresses: dict[str, str] = field(default_factory=dict)  # by name; the keys are secrets


def is_address(engine: str) -> bool:
    return "://" in engine


def is_program(engine: str) -> bool:
    return not is_address(engine) and ("/" in engine or "\\" in engine)


def engine_kind(workspace: Workspace, engine: str | None) -> Kind:
    name = (engine or "").strip().casefold()
    if name in (Kind.OLLAMA, Kind.VLLM):
        return Kind(name)
    if is_address(name) or (name and name in workspace.settings.read(RemoteSettings).addresses):
        return Kind.REMOTE
    return Kind.LLAMA_CPP
