"""The folder for the large files of a try-on or a comparison. The holder of its lock owns them."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fitroom.core.task import Task
from fitroom.storage.locks import locked
from fitroom.storage.workspace import Workspace


def _folder(workspace: Workspace) -> Path:
    return workspace.cache / "try-on"


def _lock(workspace: Workspace) -> Path:
    return workspace.locks / "try-on.lock"


@contextmanager
def hollow_folder(workspace: Workspace, task: Task) -> Iterator[Path]:
    """Yield an empty folder to one try-on at a time, since two would slow each other."""
    folder = _folder(workspace)
    with locked(_lock(workspace), task, "Waiting for another try-on or check to finish"):
        _remove(folder)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        finally:
            _remove(folder)


@contextmanager
def unlinked(folder: Path) -> Iterator[None]:
    """Unlink the folder's files, so that nothing is left behind if the process is killed.

    The files stay open, because freeing gigabytes of their cached pages would disturb a timing.
    """
    with ExitStack() as files:
        for path in folder.iterdir():
            files.enter_context(path.open("rb"))
        _remove(folder)
        yield


def _remove(folder: Path) -> None:
    """Remove the folder. Windows cannot remove an open file, so a later call does that."""
    shutil.rmtree(folder, ignore_errors=True)


def sweep(workspace: Workspace) -> None:
    """Remove what a killed try-on left, unless one is running."""
    if not _folder(workspace).exists():
        return
    from filelock import FileLock

    with suppress(OSError), FileLock(_lock(workspace), timeout=0):  # Timeout is an OSError
        _remove(_folder(workspace))
