"""Turns a folder of code into one attachment, without hidden, ignored or generated files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fitroom.chat.attachments import MAX_TEXT_BYTES, looks_like_text, refused, text_attachment
from fitroom.chat.conversation import Attachment
from fitroom.chat.wording import counted
from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.core.task import Progress, Task
from fitroom.storage.files import decode_text, read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_FILES = 2000
MAX_CODE_FILE_BYTES = 500_000  # a larger one is data, or generated
_ALWAYS_IGNORED = (
    # Hidden and generated files.
    ".*",
    "node_modules/",
    "__pycache__/",
    "venv/",
    "*.lock",
    "*-lock.*",
    "*.min.*",
    # Secrets.
    "*.pem",
    "*.key",
    "*.env",
    "id_rsa*",
    "id_ed25519*",
    "id_ecdsa*",
)


def folder_attachment(folder: Path, task: Task) -> Attachment:
    """Join the folder's text files into one attachment, and name the files that were skipped."""
    parts = []
    skipped = []
    size = 0
    for count, path in enumerate(_files(folder, task)):
        if count >= MAX_FILES or size > MAX_TEXT_BYTES:
            limit = f"{MAX_FILES:,} files or {units.file_size(MAX_TEXT_BYTES)} of text"
            raise refused(folder.name, f"it has more than {limit}. Attach a folder inside it")
        name = path.relative_to(folder).as_posix()
        raw = None
        task.report(Progress(f"Reading {folder.name}"))
        with suppress(OSError):
            if path.stat().st_size <= MAX_CODE_FILE_BYTES:
                raw = path.read_bytes()
        if raw is None or not looks_like_text(raw):
            skipped.append(name)
        else:
            parts.append(f"==> {name} <==\n{decode_text(raw).rstrip()}")
            size += len(raw)
    if not parts:
        raise refused(folder.name, "it holds no text files")
    title = f"{folder.name} ({counted(len(parts), 'file')})"
    if skipped:
        parts.insert(0, f"Left out, as too large or not text: {', '.join(skipped)}")
    return text_attachment(title, "\n\n".join(parts))


def _files(folder: Path, task: Task) -> Iterator[Path]:
    """Yield the files that are not ignored.

    Links are not followed, because they may lead to files that the user did not choose.
    """
    from pathspec import GitIgnoreSpec

    rules = {folder: [(folder, GitIgnoreSpec.from_lines(_ALWAYS_IGNORED))]}
    for place, folders, files in os.walk(folder):
        task.cancel.check()
        here = Path(place)
        specs = list(rules.get(here) or rules[here.parent])
        rules[here] = specs
        with suppress(FitroomError, ValueError):
            lines = read_text(here / ".gitignore").splitlines()
            specs.append((here, GitIgnoreSpec.from_lines(lines)))
        folders[:] = sorted(name for name in folders if not _is_ignored(here / name, specs, "/"))
        for name in sorted(files):
            path = here / name
            if not _is_ignored(path, specs) and path.is_file() and not path.is_symlink():
                yield path


def _is_ignored(path: Path, specs: list[tuple[Path, "GitIgnoreSpec"]], suffix: str = "") -> bool:
    """Match a path against each folder's rules. A folder's path needs the suffix "/"."""
    return any(spec.match_file(path.relative_to(root).as_posix() + suffix) for root, spec in specs)
