"""The first release stored full paths. This mends them in a folder that was moved or copied."""

import os
from dataclasses import replace
from pathlib import Path

from fitroom.models.index import Index, KnownFile
from fitroom.models.stores import FITROOM, Store
from fitroom.storage.database import unless_full
from fitroom.storage.workspace import Workspace


def files_at_home(workspace: Workspace, index: Index) -> dict[Path, KnownFile]:
    """The index's files, with those of the former data folder placed in this one."""
    known = index.files()
    early = [file for file in known.values() if file.facts.version == 0]
    homes = (_former_home(file, workspace, known) for file in early)
    if (former := next(filter(None, homes), None)) is None:
        return known

    def here(path: Path) -> Path:
        return workspace.home / path.relative_to(former) if path.is_relative_to(former) else path

    stale = [file for file in early if file.path.is_relative_to(former)]
    mended = [
        replace(file, path=here(file.path), store=Store(file.store.owner, here(file.store.root)))
        for file in stale
    ]
    with unless_full():
        workspace.settings.adopt_paths(former)
        index.change_files(mended, [file.path for file in stale])
    for file in stale:
        del known[file.path]
    return known | {file.path: file for file in mended}


def _former_home(
    file: KnownFile, workspace: Workspace, known: dict[Path, KnownFile]
) -> Path | None:
    root, home = file.store.root, workspace.home
    if root.is_relative_to(home) or not file.path.is_relative_to(root):
        return None
    for folder in root.parents:
        twin = home / file.path.relative_to(folder)
        was_copied = os.path.exists(folder / workspace.database.path.name)  # noqa: PTH110 (it raises nothing)
        was_moved = file.store.owner == FITROOM and not os.path.exists(root)  # noqa: PTH110
        if (was_copied or was_moved) and twin not in known and twin.is_file():
            return folder
        # A copy that left the models out must not delete the original's either.
        is_its_own = root == folder / "models" and root != workspace.models_folder()
        if was_copied and is_its_own and file.store.owner == FITROOM:
            return folder
    return None
