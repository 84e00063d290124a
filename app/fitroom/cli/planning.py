"""The computer that `plan`, `fit` and `suggest` plan for."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fitroom.core.errors import Cancelled, FitroomError
from fitroom.core.task import Task
from fitroom.engines.snapshot import Snapshot
from fitroom.hardware.machine import load_machine
from fitroom.storage.workspace import Workspace


@contextmanager
def planning_snapshot(
    workspace: Workspace, machine_file: Path | None, task: Task
) -> Iterator[Snapshot]:
    """Give the described machine, or this one without the models that a launch would unload."""
    if machine_file:
        yield Snapshot(workspace, described=load_machine(machine_file))
        return
    from fitroom.client.client import Client

    with closing(Client(workspace)) as client:
        try:
            client.connect(task, start=False)
        except Cancelled:
            raise
        except FitroomError as error:
            task.tell(f"{error.message} The memory of its models is counted as taken.")
        yield client.snapshot()
