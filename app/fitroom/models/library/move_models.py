"""Move the models folder. At every moment each file is whole in one place or the other.

A move that was killed is finished by asking for it again.
"""

import hashlib
import os
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fitroom.core.errors import FitroomError
from fitroom.core.task import Task
from fitroom.models.library.collection import check_not_running, tidy
from fitroom.models.library.index import KnownFile
from fitroom.models.library.model_store import ModelStore
from fitroom.models.library.pull import to_fetch
from fitroom.models.library.scan import scan_files
from fitroom.models.library.stores import FITROOM, Store
from fitroom.net.disk import check_room, read_chunks, sha256_of, writing_to
from fitroom.net.partial import Partial
from fitroom.storage.database import unless_full
from fitroom.storage.files import full_path, is_full
from fitroom.storage.locks import locked
from fitroom.storage.workspace import FolderSettings, Workspace


@dataclass(frozen=True)
class _Move:
    source: Path
    root: Path
    target: Path
    known: KnownFile | None = None  # None for a part of an unfinished download

    @property
    def draft(self) -> Path:
        return self.target.with_name(f".{self.target.name}.copy")

    @property
    def copied_bytes(self) -> int:
        """The bytes that an interrupted move had already copied."""
        return self.draft.stat().st_size if self.draft.exists() else 0


def move_models(workspace: Workspace, folder: Path, task: Task) -> int:
    """Move Fitroom's own files to `folder`, and return their size. Other programs' files stay."""
    with locked(workspace.locks / "move.lock", task, "Another Fitroom is moving the models"):
        return _move_models(workspace, Path(os.path.normpath(full_path(folder))), task)


def _move_models(workspace: Workspace, folder: Path, task: Task) -> int:
    model_store = ModelStore(workspace)
    here, _ = scan_files(workspace, model_store, task, task.tell)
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
    check_not_running(move.known for move in moves if move.known)
    moved_bytes = sum(move.source.stat().st_size for move in moves)
    with ExitStack() as locks, writing_to(folder):
        for partial in {p.target: p for p in begun if p.path.exists()}.values():
            locks.enter_context(partial.held(None))
        folder.mkdir(parents=True, exist_ok=True)
        _apply_moves(workspace, model_store, moves, folder, task)
    tidy(
        [(move.source, move.root) for move in moves]
        + [(p.target, model_store.folder) for p in begun]
    )
    return moved_bytes


def _apply_moves(
    workspace: Workspace, model_store: ModelStore, moves: list[_Move], folder: Path, task: Task
) -> None:
    _check_targets(moves, task)
    to_copy = [m for m in moves if not m.target.exists() and not _on_one_disk(m.source, folder)]
    check_room(folder, sum(m.source.stat().st_size - m.copied_bytes for m in to_copy), "the move")
    store = Store(FITROOM, folder)
    renamed = []
    # The targets are recorded first, so that a file is known as ours wherever a kill leaves it.
    noted = [replace(m.known, path=m.target, store=store) for m in moves if m.known]
    new_rows = [file for file in noted if file.path not in model_store.known]
    # A full disk is a common reason to move, and then nothing can be saved until files have left.
    makes_room = any(_on_one_disk(move.source, workspace.home) for move in to_copy)
    saving = unless_full if makes_room else nullcontext
    if is_full(workspace.home) and not makes_room:
        message = f"The disk that holds {workspace.home} is full, so a move could not be recorded."
        raise FitroomError("disk_full", message)
    with saving():
        model_store.save(*new_rows)
    try:
        for move in to_copy:
            _copy(move, task)
        task.cancel.check()
        check_not_running(move.known for move in moves if move.known)
        for move in moves:
            if not move.target.exists():
                move.target.parent.mkdir(parents=True, exist_ok=True)
                move.source.rename(move.target)
                renamed.append(move)
        with saving():
            workspace.settings.update(FolderSettings, models=str(folder))
    except BaseException:
        for move in renamed:
            move.target.rename(move.source)
        for move in to_copy:
            move.target.unlink(missing_ok=True)
        tidy([(move.target, folder) for move in (*to_copy, *renamed)])
        with unless_full():
            model_store.save(drop=[file.path for file in new_rows])
        raise
    arrived = [
        replace(m.known, path=m.target, store=store, mtime_ns=m.target.stat().st_mtime_ns)
        for m in moves
        if m.known
    ]
    for move in moves:
        try:
            # A link, a second mount or other letter case can make both names one file.
            if move.source.exists() and not move.source.samefile(move.target):
                move.source.unlink()
        except OSError as error:
            task.tell(f"{move.source} was copied, but cannot be deleted: {error.strerror}.")
    workspace.settings.update(FolderSettings, models=str(folder))
    model_store.save(*arrived, drop=[move.source for move in moves])


def _check_targets(moves: list[_Move], task: Task) -> None:
    targets = Counter(move.target for move in moves)
    for move in moves:
        if targets[move.target] > 1 or (
            move.target.exists() and sha256_of(move.target, task) != sha256_of(move.source, task)
        ):
            message = f"{move.target} would be overwritten by a different file. Nothing was moved."
            raise FitroomError("file_exists", message)


def _on_one_disk(file: Path, folder: Path) -> bool:
    # A link's own target may be relative, so what it leads to is copied.
    return not file.is_symlink() and file.stat().st_dev == folder.stat().st_dev


def _copy(move: _Move, task: Task) -> None:
    move.draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        was_begun = move.copied_bytes > 0
        copied = _finish_draft(move, task)
        if not copied and was_begun:  # the part from an earlier move was bad, so start again
            copied = _finish_draft(move, task)
        if not copied:
            message = f"The copy of {move.source.name} differs from it. Nothing was moved."
            raise FitroomError("checksum_mismatch", message)
        source = move.source.stat()
        with suppress(OSError):  # with the same time, it still counts as verified
            os.utime(move.draft, ns=(source.st_atime_ns, source.st_mtime_ns))
        move.draft.replace(move.target)
    finally:
        move.draft.unlink(missing_ok=True)


def _finish_draft(move: _Move, task: Task) -> bool:
    """Complete the draft copy. If it then differs from the source, delete it and return False."""
    digest = hashlib.sha256()
    to_skip = move.copied_bytes
    with move.draft.open("ab") as file:
        for chunk in read_chunks(move.source, task, f"Moving {move.source.name}"):
            file.write(chunk[to_skip:])
            digest.update(chunk)
            to_skip = max(to_skip - len(chunk), 0)
        file.flush()
        os.fsync(file.fileno())
    copy_sha256 = sha256_of(move.draft, task, f"Checking the copy of {move.source.name}")
    if copy_sha256 == digest.hexdigest():
        return True
    move.draft.unlink()
    return False
