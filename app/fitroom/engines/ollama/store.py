"""The models that Ollama has: listing, pulling and unloading them."""

from dataclasses import dataclass

from fitroom.core import units
from fitroom.core.task import Task
from fitroom.engines.names import given_program
from fitroom.engines.ollama.daemon import Daemon
from fitroom.engines.ollama.server import RUN_NAME


@dataclass(frozen=True)
class Row:
    """The field names are the keys of `fitroom engine models ollama --json`."""

    model: str
    quant: str
    bytes: int
    loaded: bool
    vram_mib: int

    @property
    def state(self) -> str:
        where = f"{units.memory(self.vram_mib)} of VRAM" if self.vram_mib else "in RAM"
        return f"Loaded, {where}" if self.loaded else ""


@dataclass(frozen=True)
class Overview:
    version: str
    url: str | None  # None where it is not running, and is started when needed
    rows: tuple[Row, ...]


def overview(engine: str, task: Task) -> Overview:
    """Return Ollama's version and models, and which of them are loaded."""
    with open_daemon(engine, task) as daemon:
        vram = {m.name: m.size_vram // units.MIB for m in daemon.api.loaded(task.cancel)}
        rows = tuple(
            Row(m.name, m.details.quantization_level, m.size, m.name in vram, vram.get(m.name, 0))
            for m in daemon.api.models(task.cancel)
            if m.name in vram or not RUN_NAME.fullmatch(m.name)
        )
        return Overview(daemon.version, None if daemon.process else daemon.api.url, rows)


def pull_named(name: str, engine: str, task: Task) -> None:
    with open_daemon(engine, task) as daemon:
        daemon.api.pull(name.strip(), task)


def unload(name: str | None, engine: str, task: Task) -> tuple[str, ...]:
    """Free the memory of one model, or of all. Return their names."""
    with open_daemon(engine, task) as daemon:
        loaded = [model.name for model in daemon.api.loaded(task.cancel)]
        wanted = (name.casefold(), f"{name.casefold()}:latest") if name else None
        names = tuple(n for n in loaded if wanted is None or n.casefold() in wanted)
        for chosen in names:
            daemon.api.load(chosen, task.cancel, keep_seconds=0)
    return names


def open_daemon(engine: str | None, task: Task) -> Daemon:
    return Daemon(given_program(engine), task.cancel)
