"""Failures that a user is meant to read."""

import errno
import logging
from enum import StrEnum


class Fix(StrEnum):
    """A remedy that the window can offer as a button."""

    RETRY = "retry"
    REPLAN = "replan"
    MTP_OFF = "mtp_off"
    DOWNLOAD_AGAIN = "download_again"
    UPDATE_ENGINE = "update_engine"
    OTHER_PORT = "other_port"
    OPEN_SETTINGS = "open_settings"
    IMAGES_OFF = "images_off"
    DROP_FLAGS = "drop_flags"
    AUTOMATIC_SETTINGS = "automatic_settings"

    @property
    def label(self) -> str:
        return _LABELS[self]


_LABELS = {
    Fix.RETRY: "Try again",
    Fix.REPLAN: "Plan again",
    Fix.MTP_OFF: "Turn MTP off",
    Fix.DOWNLOAD_AGAIN: "Download again",
    Fix.UPDATE_ENGINE: "Update the engine",
    Fix.OTHER_PORT: "Use another port",
    Fix.OPEN_SETTINGS: "Open Settings",
    Fix.IMAGES_OFF: "Run without images",
    Fix.DROP_FLAGS: "Run without my flags",
    Fix.AUTOMATIC_SETTINGS: "Run with automatic settings",
}


class FitroomError(Exception):
    """A failure whose message names the cause. `code` is public: `--json` prints it."""

    def __init__(self, code: str, message: str, fix: Fix | None = None, detail: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.fix = fix
        self.detail = detail


class Cancelled(FitroomError):
    def __init__(self) -> None:
        super().__init__("cancelled", "Cancelled.")


def explain(error: Exception) -> FitroomError:
    """Put any exception into words that can be shown."""
    if isinstance(error, FitroomError):
        return error
    if isinstance(error, OSError) and error.strerror:
        where = f": {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk is full{where}. Free some space, such as by deleting a model."
            return FitroomError("disk_full", message)
        return FitroomError("system", f"{error.strerror}{where}.")
    return FitroomError(
        "unexpected",
        f"Fitroom met a problem that it did not expect ({type(error).__name__}: {error}). "
        "The details are in its log; `fitroom doctor` prints a report.",
    )


def explain_and_log(error: Exception, what_failed: str) -> FitroomError:
    """The log gets the traceback of one that was not ours."""
    if not isinstance(error, FitroomError):
        logging.getLogger(__name__).error("%s failed", what_failed, exc_info=error)
    return explain(error)
