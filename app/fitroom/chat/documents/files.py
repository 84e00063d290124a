"""Reads a file's bytes within the limits, and words the refusal of a file."""

import stat
from pathlib import Path

from fitroom.core import units
from fitroom.core.errors import FitroomError
from fitroom.storage.files import decode_text

MAX_FILE_BYTES = 100_000_000
MAX_TEXT_BYTES = 8_000_000  # two million tokens or so: more than any context
_MAX_CONTROL_SHARE = 0.02  # text has at most this share of control characters, or a single one
_CONTROLS = dict.fromkeys({*range(32)} - {9, 10, 12, 27})
OTHER_KIND = "it is not text, an image or a document that Fitroom reads. Save it as a PDF"
NEEDS_PASSWORD = "it needs a password. Save a copy without one"


class Unreadable(Exception):
    """Its message is the cause, as `refused` takes it."""


def read_file(path: Path) -> bytes:
    """Return the bytes of a regular file, refusing one that is too large or cannot be read."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise refused(path.name, "it is not a file. Attach the files themselves")
        if status.st_size > MAX_FILE_BYTES:
            raise too_large(path.name, MAX_FILE_BYTES)
        return path.read_bytes()
    except OSError as error:
        raise refused(path.name, error.strerror or "it cannot be read") from error


def looks_like_text(raw: bytes) -> bool:
    """Return whether the start of the data has few enough control characters to be text."""
    sample = decode_text(raw[:4096])
    controls = len(sample) - len(sample.translate(_CONTROLS))
    return controls <= max(len(sample) * _MAX_CONTROL_SHARE, 1)


def refused(name: str, cause: str) -> FitroomError:
    """Return the error which says why a file cannot be attached."""
    return FitroomError("bad_attachment", f"{display_name(name)} cannot be attached: {cause}.")


def display_name(name: str) -> str:
    return " ".join(name.encode(errors="replace").decode().split())


def too_large(name: str, limit_bytes: int) -> FitroomError:
    return refused(name, f"it is larger than the limit of {units.file_size(limit_bytes)}")


def too_much_text() -> Unreadable:
    return Unreadable(f"it holds more than the limit of {units.file_size(MAX_TEXT_BYTES)} of text")
