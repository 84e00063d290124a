"""File locks between the window and the command line. The system frees a dead holder's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fitroom.core.task import Progress, Task


@contextmanager
def locked(path: Path, task: Task | None = None, waiting: str = "") -> Iterator[None]:
    """Hold the lock file at `path`. While another holds it, report `waiting` to the task."""
    from filelock import FileLock, Timeout

    task = task or Task()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    while True:
        try:
            lock.acquire(timeout=0.2, poll_interval=0.02)
            break
        except Timeout:
            task.cancel.check()
            task.report(Progress(waiting or "Waiting for another Fitroom"))
    try:
        yield
    finally:
        lock.release()
