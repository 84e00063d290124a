"""A folder of code as one attachment: its text files, without what is hidden, ignored or built."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fitroom.chat.attachments import MAX_TEXT_BYTES, looks_like_text, refused, text_attachment
from fitroom.chat.conversation import Attachment
from fitroom.chat.wording import counted
from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.core.task import Progress, Task
from fitroom.storage.files import decode_text, read_text

MAX_FILES = 2000
MAX_CODE_FILE_BYTES = 500_000  # a larger one is data, or generated
_NEVER = (
    *(".*", "node_modules/", "__pycache__/", "venv/", "*.lock", "*-lock.*", "*.min.*"),
    *("*.pem", "*.key", "*.env", "id_rsa*", "id_ed25519*", "id_ecdsa*"),
)


def folder_attachment(folder: Path, task: Task) -> Attachment:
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
            raw = path.read_bytes() if path.stat().st_size <= MAX_CODE_FILE_BYTES else None
        if raw is None or not looks_like_text(raw):
            skipped.append(name)
        else:
            parts.append(f"==> {name} <==\n{decode_text(raw).rstrip()}")
            size += len(raw)
    if not parts:
        raise refused(folder.name, "it holds no text files")
    title = f"{folder.name} ({counted(len(parts), 'file')})"
    note = [f"Left out, as too large or not text: {', '.join(skipped)}"] if skipped else []
    return text_attachment(title, "\n\n".join([*note, *parts]))


def _files(folder: Path, task: Task) -> Iterator[Path]:
    """Links are not followed: they may lead to files that the user did not choose."""
    from pathspec import GitIgnoreSpec

    rules = {folder: [(folder, GitIgnoreSpec.from_lines(_NEVER))]}
    for place, folders, files in os.walk(folder):
        task.cancel.check()
        here = Path(place)
        specs = rules[here] = list(rules.get(here) or rules[here.parent])
        with suppress(FitroomError, ValueError):
            specs.append(
                (here, GitIgnoreSpec.from_lines(read_text(here / ".gitignore").splitlines()))
            )
        kept = {
            name
            for names, end in ((folders, "/"), (files, ""))
            for name in names
            if not any(
                spec.match_file((here / name).relative_to(root).as_posix() + end)
                for root, spec in specs
            )
        }
        folders[:] = sorted(kept.intersection(folders))
        paths = (here / name for name in sorted(kept.intersection(files)))
        yield from (path for path in paths if path.is_file() and not path.is_symlink())
