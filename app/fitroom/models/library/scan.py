"""Brings the index up to date with the disk, reading only the headers of new or changed files."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fitroom.core.task import Progress, Task
from fitroom.models.gguf.header import Landmarks
from fitroom.models.library.index import KnownFile, examine
from fitroom.models.library.model_store import ModelStore
from fitroom.models.library.stores import ADDED, CHOSEN, FITROOM, Store
from fitroom.storage.database import unless_full

# An empty folder under one of these is a mount point without its drive.
_MOUNT_FOLDERS = ("/mnt", "/media", "/run/media", "/Volumes")


def scan_files(
    model_store: ModelStore, task: Task, note: Callable[[str], object]
) -> tuple[list[KnownFile], list[KnownFile]]:
    """Update the index. Return the files that are here, and those whose drive is offline."""
    found_all = {found.path: found for found in model_store.search(task.cancel, note)}
    stores = model_store.stores()
    offline = []
    gone = []
    for path, known in model_store.known.items():
        if path in found_all:
            continue
        still_listed = model_store.owns(path) or known.store in stores
        if still_listed and _is_offline(known.store, model_store):
            offline.append(known)
        else:
            gone.append(path)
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
