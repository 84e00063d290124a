"""conda-forge's llama.cpp, for when GitHub cannot be reached. No conda needs to be present."""

import asyncio
import os
import shutil
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import rattler

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.task import Progress, Task

T = TypeVar("T")
_SPEC = "llama.cpp * cpu*"
_STEP = "Installing llama.cpp from conda-forge"
_LISTING_TIMEOUT_S = 180


class _Reporter(rattler.InstallerReporter):
    """Adds up the packages' downloads. Its methods run on rattler's threads."""

    def __init__(self, task: Task, total_bytes: int) -> None:
        self._task = task
        self._total_bytes = total_bytes
        self._done_bytes: dict[int, int] = {}
        self._began = time.monotonic()

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._done_bytes[download_idx] = progress
        if not self._task.cancel.requested:
            done = sum(list(self._done_bytes.values()))
            rate = done / max(time.monotonic() - self._began, 0.1)
            self._task.report(Progress(_STEP, done, self._total_bytes, rate))


def install_package(folder: Path, scratch: Path, task: Task) -> None:
    """Install into `folder`, which cannot be moved afterwards."""
    task.report(Progress(_STEP))
    try:
        asyncio.run(_install(folder, scratch, task))
    except FitroomError:
        raise
    except Exception as error:  # rattler's errors have no common base
        cause = str(error).strip() or "it did not answer"
        if "no space left" in cause.lower() or "not enough space" in cause.lower():
            message = f"The disk that holds {folder.parent} is full. The engine needs about 1 GB."
            raise FitroomError("disk_full", message, Fix.RETRY) from error
        message = "conda-forge's build could not be fetched."
        raise FitroomError("conda_failed", message, Fix.RETRY, cause[:600]) from error
    # What was installed is linked or copied from here. After a failure it is kept for the next try.
    shutil.rmtree(scratch, ignore_errors=True)


async def _install(folder: Path, scratch: Path, task: Task) -> None:
    channel = os.environ.get("FITROOM_CONDA_CHANNEL") or "conda-forge"
    solving = rattler.solve(
        [channel],
        [_SPEC],
        gateway=rattler.Gateway(scratch / "listings"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    records = await asyncio.wait_for(_cancellable(solving, task.cancel), _LISTING_TIMEOUT_S)
    total_bytes = sum(record.size or 0 for record in records)
    installing = rattler.install(
        records,
        folder,
        cache_dir=scratch / "packages",
        execute_link_scripts=False,
        show_progress=False,
        reporter=_Reporter(task, total_bytes),  # type: ignore[abstract]  # the rest have defaults
    )
    await _cancellable(installing, task.cancel)


async def _cancellable(work: Coroutine[Any, Any, T], cancel: Cancel) -> T:
    running = asyncio.ensure_future(work)
    try:
        while not running.done():
            cancel.check()
            await asyncio.wait([running], timeout=0.1)
        return running.result()
    finally:
        running.cancel()
