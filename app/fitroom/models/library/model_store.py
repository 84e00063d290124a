"""Where a hub's file belongs on this computer, and whether it is here already.

The first release stored full paths. They are corrected here when the data folder has been moved.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.model import Model, ModelFile
from fitroom.core.task import Task
from fitroom.models import starter
from fitroom.models.hub.address import is_repo
from fitroom.models.library.index import Index, KnownFile, examine
from fitroom.models.library.local import local_models
from fitroom.models.library.stores import (
    ADDED,
    CHOSEN,
    FITROOM,
    Found,
    Store,
    find_files,
    other_programs,
    stat_file,
)
from fitroom.models.names import is_safe, shard_name
from fitroom.net.disk import sha256_of
from fitroom.storage.database import unless_full
from fitroom.storage.files import full_path
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class LibrarySettings:
    SECTION: ClassVar[str] = "library"
    added: tuple[str, ...] = ()  # folders and files to list, besides other programs'
    folder_confirmed: bool = False  # the user has seen where downloads go


class ModelStore:
    """The models folder and the index, as they were when this was made."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.index = Index(workspace.database)
        self.known = load_known_files(workspace, self.index)
        self.folder = workspace.models_folder().absolute()
        self.default_folder = (workspace.home / "models").absolute()

    @cached_property
    def _by_sha256(self) -> dict[str | None, list[KnownFile]]:
        files = defaultdict(list)
        for known in self.known.values():
            files[known.sha256].append(known)
        return files

    def stores(self) -> list[Store]:
        """Return the places to search. A file under two of them belongs to the earlier."""
        return [
            *other_programs(),
            Store(FITROOM if self.folder == self.default_folder else CHOSEN, self.folder),
            *self._added,
        ]

    def search(self, cancel: Cancel, note: Callable[[str], object]) -> Iterator[Found]:
        """Yield every GGUF file in every store, once, however many links lead to it."""
        # Our downloads stay ours in another program's folder, or in an earlier models folder.
        ours = [stat_file(path, k.store) for path, k in self.known.items() if self.owns(path)]
        stored = (found for store in self.stores() for found in find_files(store, cancel, note))
        seen = set()
        paths = set()
        for found in chain(filter(None, ours), stored):
            paths.add(found.path)
            if found.inode not in seen:
                seen.add(found.inode)
                yield found
        # A file stays listed when its folder is no longer searched. The models folder may have been
        # changed, or only a terminal may have the variable that names another program's.
        for known in [known for path, known in self.known.items() if path not in paths]:
            left = stat_file(known.path, known.store, known.title)
            if left and left.inode not in seen and self.is_wanted(known):
                seen.add(left.inode)
                yield left

    def is_wanted(self, file: KnownFile) -> bool:
        """Return False if the user has taken the file's folder off the list of added ones."""
        return file.store.owner != ADDED or file.store in self._added

    @cached_property
    def _added(self) -> list[Store]:
        added = self._workspace.settings.read(LibrarySettings).added
        return [Store(ADDED, full_path(place)) for place in added]

    def owns(self, path: Path) -> bool:
        """Return whether the file is Fitroom's own, and so may be replaced or deleted."""
        known = self.known.get(path)
        return known.store.owner == FITROOM if known else path.is_relative_to(self.default_folder)

    def place(self, file: ModelFile) -> Path:
        """Return the path in the models folder to which a hub's file is downloaded."""
        repo = file.repo or starter.REPO
        if not (is_repo(repo) and is_safe(file.name)):
            raise FitroomError("unsafe_name", f"{file.name!r} is not a safe name for a file.")
        if file in starter.SOURCES:  # deleted after use, so kept apart from a user's own copy
            return self.folder.joinpath(repo, ".converting", file.name)
        branch = f"@{quote(file.branch, safe='').replace('.', '%2E')}" if file.branch else ""
        return self.folder.joinpath(repo + branch, file.name)

    def check_connected(self) -> None:
        """Raise an error if the models folder is on a drive that is not connected.

        Creating the missing folder would fill the system's disk under the absent drive's path.
        """
        held = any(path.is_relative_to(self.folder) for path in self.known)
        if held and not self.folder.is_dir() and self.folder != self.default_folder:
            message = (
                f"The models folder {self.folder} is offline. "
                "Connect its drive, or choose another folder in Settings."
            )
            raise FitroomError("folder_offline", message, Fix.OPEN_SETTINGS)

    def locate(self, model: Model) -> Model:
        """Fill in the paths of the files that are here. Nothing is read but the index."""
        if not any(file.repo for file in model.files) and model.ref != starter.MODEL.ref:
            return model
        located = model.with_files(lambda file: replace(file, path=next(self._copies(file), None)))
        model = replace(
            located,
            projector=_companion(model.projector, located.projector),
            mtp_head=_companion(model.mtp_head, located.mtp_head),
        )
        if len(model.files) == 1:
            return model
        # An engine finds the later shards by the first one's name, so they must lie together.
        for first in self._copies(model.files[0]):
            numbers = range(1, len(model.files) + 1)
            paths = [first.with_name(shard_name(first.name, number)) for number in numbers]
            shards = list(zip(model.files, paths, strict=True))
            if all(path in self._copies(file) for file, path in shards):
                return replace(model, files=tuple(replace(f, path=path) for f, path in shards))
        files = (f if f.path == self.place(f) else replace(f, path=None) for f in model.files)
        return replace(model, files=tuple(files))

    def with_own_companions(self, model: Model) -> Model:
        """Give a hub's model the projector and MTP head that its file has under its own name.

        Each is used only where the hub's is not on this computer.
        """
        shards = [self.known[file.path] for file in model.files if file.path in self.known]
        if not model.path or not model.files[0].repo or len(shards) < len(model.files):
            return model
        others = (k for k in self.known.values() if k.facts.role != "model" and not k.forgotten)
        for local in local_models(shards, filter(KnownFile.is_unchanged, others)):
            return with_companions_of(model, local.model)
        return model

    def may_have_files(self, model: Model) -> bool:
        """Return whether a pulled model's file is still here, though it may have been modified."""
        sha256 = model.files[0].sha256
        return any(k.expected_sha256 == sha256 and k.path.exists() for k in self.known.values())

    def lookalike(self, file: ModelFile) -> Path | None:
        """Return a local file of the same size that has not been checksummed yet, if any."""
        for known in self.known.values():
            unchecked = not (known.sha256 or known.forgotten)
            possible = file.sha256 and known.expected_sha256 in (None, file.sha256)
            if known.size_bytes == file.size_bytes and unchecked and possible:
                return known.path if known.is_unchanged() else None
        return None

    def _copies(self, file: ModelFile) -> Iterator[Path]:
        place = self.place(file)
        if file.sha256:
            same = [k for k in self._by_sha256.get(file.sha256, ()) if not k.forgotten]
            same.sort(key=lambda known: known.path != place)
            yield from (known.path for known in same if known.is_unchanged())
            return
        # There is no checksum, so trust the path: only whole files are ever put there.
        found = stat_file(place, Store(FITROOM, self.folder))
        if found:
            known = self.known.get(place)
            size_agrees = not file.revision or file.size_bytes in (None, found.size_bytes)
            suspect = known and (known.damaged or not known.is_same(found))
            if size_agrees and not suspect:
                yield place

    def adopt(self, files: list[ModelFile], task: Task) -> None:
        """Checksum whatever has the size of one of `files`, so that `locate` finds true copies."""
        wanted = {file.sha256: file for file in files if file.sha256}
        found_all = self.search(task.cancel, lambda _: None) if wanted else ()
        for found in sorted(found_all, key=lambda found: found.store.owner != FITROOM):
            sizes = {file.size_bytes for file in wanted.values()}
            if found.size_bytes not in sizes or found.named_sha256 not in (None, *wanted):
                continue
            known = examine(found, self.known.get(found.path))
            if known.forgotten:
                continue
            try:
                sha256 = known.sha256 or sha256_of(found.path, task)
            except OSError:
                continue
            expected = sha256 if sha256 in wanted else known.expected_sha256
            self.save(replace(known, sha256=sha256, expected_sha256=expected))
            if wanted.pop(sha256, None) and found.store.owner != FITROOM:
                task.tell(f"{found.path} is the same file, so it is used where it lies.")

    def record(self, path: Path, sha256: str) -> KnownFile:
        """Remember a file that has just been downloaded."""
        found = stat_file(path, Store(FITROOM, self.folder))
        if found is None:
            raise FitroomError("missing_file", f"{path} vanished as soon as it was downloaded.")
        before = self.known.get(path)
        if before and before.is_same(found):
            found = replace(found, store=before.store)  # it was there already
        self.save(replace(examine(found, None), sha256=sha256, expected_sha256=sha256))
        return self.known[path]

    def save(self, *files: KnownFile, drop: Sequence[Path] = ()) -> None:
        """Update the index. This object keeps the change even if the disk has no room for it."""
        for path in drop:
            self.known.pop(path, None)
        self.known.update({file.path: file for file in files})
        vars(self).pop("_by_sha256", None)
        self.index.change_files(files, drop)


def with_companions_of(model: Model, local: Model) -> Model:
    """Return a hub's model with a local model's companions, in place of any that are not here."""

    def best(hubs: ModelFile | None, own: ModelFile | None) -> ModelFile | None:
        return hubs if hubs and hubs.path else own or hubs

    projector = best(model.projector, local.projector)
    return replace(model, projector=projector, mtp_head=best(model.mtp_head, local.mtp_head))


def _companion(before: ModelFile | None, located: ModelFile | None) -> ModelFile | None:
    """A companion that no hub has keeps its path while it is there, and is dropped otherwise."""
    if before is None or before.repo:
        return located
    return before if before.path and before.path.exists() else None


def load_known_files(workspace: Workspace, index: Index) -> dict[Path, KnownFile]:
    """Return the index's files, correcting paths that point into a former data folder."""
    known = index.files()
    early = [file for file in known.values() if file.facts.version == 0]
    homes = (_former_home(file, workspace, known) for file in early)
    former = next(filter(None, homes), None)
    if former is None:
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
    """Return the data folder that this one was moved or copied from, if the file shows it."""
    root = file.store.root
    home = workspace.home
    if root.is_relative_to(home) or not file.path.is_relative_to(root):
        return None
    for folder in root.parents:
        twin = home / file.path.relative_to(folder)
        was_copied = os.path.exists(folder / workspace.database.path.name)  # noqa: PTH110 (it raises nothing)
        was_moved = file.store.owner == FITROOM and not os.path.exists(root)  # noqa: PTH110
        if (was_copied or was_moved) and twin not in known and twin.is_file():
            return folder
        # In a copy that left the models out, the original's models must not be deletable either.
        is_its_own = root == folder / "models" and root != workspace.models_folder()
        if was_copied and is_its_own and file.store.owner == FITROOM:
            return folder
    return None
