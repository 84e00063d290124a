"""Fitroom's own log: two files of at most a megabyte."""

import logging
import re
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from fitroom.storage.redaction import masked

# What is kept of a line: a record of Fitroom's own, the head of another's, or a traceback's frame.
_OWN_WORDS = re.compile(
    rb"[\d-]{10} [\d:,]{12} [A-Z]+ (fitroom\S* (?!Qt:).*|\S+)"
    rb'|Traceback \(most recent call last\):|  File ".*", line \d+, in \S+|[\w.]+Error\b'
)


class _Log(RotatingFileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))

    def rotate(self, source: str, dest: str) -> None:
        with suppress(PermissionError):  # on Windows, while another Fitroom has it open
            super().rotate(source, dest)


def blank_quoted_text(folder: Path) -> None:
    """Overwrite what the log quotes of engines, libraries and exceptions, which may quote a chat.

    No file changes its length, so another Fitroom can go on adding to it.
    """
    for path in folder.glob("fitroom.log*"):
        with suppress(FileNotFoundError), path.open("r+b") as file:
            content = file.read()
            file.seek(0)
            file.write(re.sub(rb"[^\r\n]+", _blanked, content))


def _blanked(line: re.Match[bytes]) -> bytes:
    kept = _OWN_WORDS.match(line[0])
    return (kept[0] if kept else b"").ljust(len(line[0]))


def start_log(folder: Path) -> None:
    handler: logging.Handler
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handler = _Log(
            folder / "fitroom.log",
            maxBytes=1_000_000,
            backupCount=1,
            encoding="utf-8",
            errors="backslashreplace",
            delay=True,
        )
    except OSError:  # the first real write to this folder reports the cause
        handler = logging.NullHandler()
    logging.raiseExceptions = False  # a full disk must not print tracebacks
    logging.basicConfig(handlers=[handler], format="%(asctime)s %(levelname)s %(name)s %(message)s")
    logging.getLogger("fitroom").setLevel(logging.INFO)
