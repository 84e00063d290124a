"""This computer at one moment: whatever planning has to read, each read once on first use."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from fitroom.core.engine import Engine
from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.machine import Machine
from fitroom.core.model import Model
from fitroom.core.shape import Shape
from fitroom.core.task import Task
from fitroom.hardware.machine import scan
from fitroom.hardware.programs import Program, running_programs
from fitroom.models.shapes import read_shape
from fitroom.storage.workspace import Workspace

T = TypeVar("T")
FreeMemory = Callable[[Machine], Machine]  # adds what will have been freed by the time of a launch


class Snapshot:
    """The table keeps one while a slider moves. A launch takes a new one."""

    def __init__(
        self,
        workspace: Workspace,
        free_memory: FreeMemory = lambda machine: machine,
        described: Machine | None = None,
        usual_engine: str | None = None,
    ) -> None:
        """On a `described` machine, this one's engine and default profiles count only if named.

        `usual_engine` is the one that a launch has settled on, for options that name none.
        """
        self.workspace = workspace
        self.described = described
        self.usual_engine = usual_engine
        self._free_memory = free_memory
        self._known: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, read: Callable[[], T]) -> T:
        """A failure is remembered too, so that every row does not wait for it again."""
        if key not in self._known:
            try:
                self._known[key] = read()
            except Cancelled:
                raise
            except FitroomError as error:
                self._known[key] = error
        known = self._known[key]
        if isinstance(known, FitroomError):
            raise known.with_traceback(None)
        return cast(T, known)

    def machine(self, engine: Engine, task: Task) -> Machine:
        """As this engine sees it."""
        return self.described or self.remember(
            ("machine", engine.capabilities.gpus),
            lambda: self._free_memory(scan(self.workspace, task, engine)),
        )

    def programs(self, machine: Machine) -> tuple[Program, ...]:
        """Return the user's other programs, with what each holds of this machine's memory."""
        key = ("programs", tuple(gpu.id for gpu in machine.gpus))
        return self.remember(key, lambda: running_programs(machine.gpus))

    def shape(self, model: Model, task: Task) -> Shape:
        return self.remember(("shape", model), lambda: read_shape(self.workspace, model, task))

    def add_shape(self, model: Model, shape: Shape) -> None:
        """For a caller that reads headers at its own pace."""
        self._known["shape", model] = shape
