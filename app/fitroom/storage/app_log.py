"""Fitroom's own log: two files of at most a megabyte."""

import logging
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from fitroom.storage.redaction import masked


class _Log(RotatingFileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))

    def rotate(self, source: str, dest: str) -> None:
        with suppress(PermissionError):  # on Windows, while another Fitroom has it open
            super().rotate(source, dest)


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
