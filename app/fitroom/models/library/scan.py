"""Brings the index up to date with the disk, reading only the headers of new or changed files."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fitroom.core.task import Progress, Task
from fitroom.models.gguf.header import Landmarks
from fitroom.models.library.index import KnownFile, examine
from fitroom.models.library.model_store import ModelStore
from fitroom.models.library.stores import ADDED, CHOSEN, FITROOM, Found, Store
from fitroom.storage.database import unless_full
from fitroom.storage.file_names import typable_name
from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace

# An empty folder under one of these is a mount point without its drive.
_MOUNT_FOLDERS = ("/mnt", "/media", "/run/media", "/Volumes")
_NOTED_FOR_S = 24 * 3600


@dataclass(frozen=True)
class _Missing:
    name: str
    size_bytes: int
    mtime_ns: int
    noticed_at: float


def scan_files(
    workspace: Workspace, model_store: ModelStore, task: Task, note: Callable[[str], object]
) -> tuple[list[KnownFile], list[KnownFile]]:
    """Update the index. Return the files that are here, and those whose drive is offline."""
    found_all = {found.path: found for found in model_store.search(task.cancel, note)}
    offline = []
    gone = []
    for path, known in model_store.known.items():
        if path in found_all:
            continue
        is_away = _is_behind_broken_link(known) or _is_offline(known.store, model_store)
        if is_away and model_store.is_wanted(known) and not os.path.exists(path):  # noqa: PTH110
            offline.append(known)
        else:
            gone.append(path)
    vanished = [model_store.known[path] for path in gone]
    _note_missing(workspace, filter(model_store.is_wanted, vanished), found_all.values(), note)
    here: list[KnownFile] = []
    landmarks: Landmarks = {}
    try:
        for path, found in found_all.items():
            before = model_store.known.get(path)
            if not (before and before.is_same(found)):
                task.cancel.check()
                task.report(Progress("Reading new files", len(here), len(found_all)))
            here.append(examine(found, before, landmarks))
    finally:  # so that a cancelled first scan is not wasted
        with unless_full():  # a full disk is when the list is needed most
            changed = [file for file in here if file != model_store.known.get(file.path)]
            model_store.save(*changed, drop=gone)
    return here, offline


def _note_missing(
    workspace: Workspace,
    vanished: Iterable[KnownFile],
    found_all: Iterable[Found],
    note: Callable[[str], object],
) -> None:
    """Name the models whose files have gone lately, unless they were only moved or have come back.

    They are recorded in a file, because the scan that misses one may be the server's.
    """
    record = workspace.cache / "missing-models.json"
    before: dict[str, _Missing] = {}
    with suppress(OSError, msgspec.DecodeError):
        before = msgspec.json.decode(record.read_bytes(), type=dict[str, _Missing])
    now = time.time()
    missing = dict(before)
    for file in vanished:
        if file.facts.role == "model" and not file.forgotten:
            name = typable_name(file.title or file.path.name)
            missing[typable_name(file.path)] = _Missing(name, file.size_bytes, file.mtime_ns, now)
    if not missing:
        return
    stamps = {(found.size_bytes, found.mtime_ns) for found in found_all}
    missing = {
        path: file
        for path, file in missing.items()
        if now - file.noticed_at < _NOTED_FOR_S
        and (file.size_bytes, file.mtime_ns) not in stamps
        and not os.path.exists(path)  # noqa: PTH110 (it raises nothing)
    }
    if missing != before:
        with suppress(OSError):
            write_atomically(record, msgspec.json.encode(missing))
    for path, model in missing.items():
        note(f"{model.name} has left the library, because {path} is gone.")


def _is_behind_broken_link(file: KnownFile) -> bool:
    """Return whether a folder on the file's path is a link to a drive that is not connected."""
    return any(
        os.path.islink(folder) and not os.path.exists(folder)  # noqa: PTH110, PTH114 (never raise)
        for folder in file.path.parents
    )


def _is_offline(store: Store, model_store: ModelStore) -> bool:
    root = store.root
    if root == model_store.default_folder:
        return False
    if store.owner == ADDED and root.suffix.lower() == ".gguf":
        root = root.parent
    with suppress(OSError):
        return not any(root.iterdir()) and any(map(root.is_relative_to, _MOUNT_FOLDERS))
    # A program's folder in the user's home was deleted, unless it is a link to a drive.
    deletable = store.owner not in (FITROOM, CHOSEN, ADDED) and root.is_relative_to(Path.home())
    return not deletable or any(place.is_symlink() for place in (root, root.parent))
