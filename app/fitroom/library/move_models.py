"""Move the models folder. At every moment each file is whole in one place or the other."""

import hashlib
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from fitroom.domain.errors import FitroomError
from fitroom.domain.server import ServerState
from fitroom.domain.task import Task
from fitroom.library.collection import check_not_running, tidy
from fitroom.library.pull import to_fetch
from fitroom.models.index import KnownFile
from fitroom.models.model_store import ModelStore
from fitroom.models.scan import scan_files
from fitroom.models.stores import FITROOM, Store
from fitroom.storage.workspace import FolderSettings, Workspace
from fitroom.transfer.disk import check_room, read_chunks, sha256_of, writing_to
from fitroom.transfer.partial import Partial


@dataclass(frozen=True)
class _Move:
    source: Path
    root: Path
    target: Path
    known: KnownFile | None = None  # None for a part of an unfinished download


def move_models(
    workspace: Workspace, folder: Path, task: Task, server: ServerState | None = None
) -> int:
    """Take Fitroom's own files along to `folder`, and return their bytes. Others' files stay."""
    folder, model_store = folder.expanduser().absolute(), ModelStore(workspace)
    here, _ = scan_files(model_store, task, task.tell)
    moves = [
        _Move(f.path, f.store.root, folder / f.path.relative_to(f.store.root), f)
        for f in here
        if f.store.owner == FITROOM
    ]
    begun = [
        Partial(model_store.place(file))
        for pull in model_store.index.unfinished()
        for file in to_fetch(model_store.locate(pull.model), pull.vision)
    ]
    pieces = {path for p in begun for path in (p.path, p.note, p.target) if path.exists()}
    moves += [
        _Move(path, model_store.folder, folder / path.relative_to(model_store.folder))
        for path in sorted(pieces - {move.source for move in moves})
    ]
    moves = [move for move in moves if move.root.resolve() != folder.resolve()]
    check_not_running(server, (move.known for move in moves if move.known))
    moved_bytes = sum(move.source.stat().st_size for move in moves)
    with ExitStack() as locks, writing_to(folder):
        for partial in {p.target: p for p in begun if p.path.exists()}.values():
            locks.enter_context(partial.held(None))
        folder.mkdir(parents=True, exist_ok=True)
        _carry_out(workspace, model_store, moves, folder, task)
    tidy(
        [(move.source, move.root) for move in moves]
        + [(p.target, model_store.folder) for p in begun]
    )
    return moved_bytes


def _carry_out(
    workspace: Workspace, model_store: ModelStore, moves: list[_Move], folder: Path, task: Task
) -> None:
    targets = [move.target for move in moves]
    for move in moves:
        if targets.count(move.target) > 1 or (
            move.target.exists() and sha256_of(move.target, task) != sha256_of(move.source, task)
        ):
            message = f"{move.target} would be overwritten by a different file. Nothing was moved."
            raise FitroomError("file_exists", message)
    far = [m for m in moves if not m.target.exists() and not _on_one_disk(m.source, folder)]
    check_room(folder, sum(move.source.stat().st_size for move in far), "the move")
    renamed: list[_Move] = []
    try:
        for move in far:
            _copy(move, task)
        task.cancel.check()
        for move in moves:
            if not move.target.exists():
                move.target.parent.mkdir(parents=True, exist_ok=True)
                move.source.rename(move.target)
                renamed.append(move)
        workspace.settings.update(FolderSettings, models=str(folder))
    except BaseException:
        for move in renamed:
            move.target.rename(move.source)
        for move in far:
            move.target.unlink(missing_ok=True)
        tidy([(move.target, folder) for move in (*far, *renamed)])
        raise
    store = Store(FITROOM, folder)
    arrived = (
        replace(m.known, path=m.target, store=store, mtime_ns=m.target.stat().st_mtime_ns)
        for m in moves
        if m.known
    )
    model_store.save(*arrived, drop=[move.source for move in moves])
    for move in moves:
        try:
            # A link, a second mount or other letter case can make both names one file.
            if move.source.exists() and not move.source.samefile(move.target):
                move.source.unlink()
        except OSError as error:
            task.tell(f"{move.source} was copied, but cannot be deleted: {error.strerror}.")


def _on_one_disk(file: Path, folder: Path) -> bool:
    # A link's own target may be relative, so what it leads to is copied.
    return not file.is_symlink() and file.stat().st_dev == folder.stat().st_dev


def _copy(move: _Move, task: Task) -> None:
    draft, digest = move.target.with_name(f".{move.target.name}.copy"), hashlib.sha256()
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as file:
            for chunk in read_chunks(move.source, task, f"Moving {move.source.name}"):
                file.write(chunk)
                digest.update(chunk)
            file.flush()
            os.fsync(file.fileno())
        if sha256_of(draft, task, f"Checking the copy of {move.source.name}") != digest.hexdigest():
            message = f"The copy of {move.source.name} differs from it. Nothing was moved."
            raise FitroomError("checksum_mismatch", message)
        draft.replace(move.target)
    finally:
        draft.unlink(missing_ok=True)
