"""Turns llama.cpp's last log lines and exit status into a cause and a remedy."""

import re
from collections.abc import Sequence

from fitroom.core.errors import FitroomError, Fix
from fitroom.engines.llama_cpp.causes import CAUSES, CRASH_STATUSES, EXPERT_CACHE_FAILED, Cause

_EVIDENCE_LINES = 6
_TAIL_LINES = 12
_SEARCHED_LINES = 400
_LEVEL = re.compile(r"(?:\d+\.\d\d\.\d{3}\.\d{3} )?([DTIWE]) ")
# These lines are ignored. A model's metadata and a client's request can say anything, and the
# engine survives the last two warnings.
_NO_EVIDENCE = re.compile(
    r"- kv +\d+:|print_info:|\| (old|new): |got exception|to fit params|allocate pinned memory"
)


class NoBuildCanRun(FitroomError):
    """The fault is the computer's, so trying another official build is of no use."""


def _level(line: str) -> str | None:
    found = _LEVEL.match(line)
    return found[1] if found else None


def _shown_by(cause: Cause, lines: Sequence[str]) -> list[str]:
    pattern = "|".join(cause.fragments)
    return [line for line in lines if pattern and re.search(pattern, line)]


def failure_of(cause: Cause, evidence: Sequence[str] = ()) -> FitroomError:
    kind = NoBuildCanRun if cause.every_build else FitroomError
    return kind(cause.code, cause.message, cause.fix, "\n".join(evidence))


def diagnose(lines: Sequence[str], status: int, expert_cache: bool = False) -> FitroomError:
    """Return why an engine ended with this status (minus the signal, where one ended it).

    If it ran with the `expert_cache`, that is blamed for a crash that has no other cause.
    """
    tail = lines[-_TAIL_LINES:]
    for cause in CAUSES:
        if status in cause.statuses:
            return failure_of(cause, tail[-_EVIDENCE_LINES:])
    suspects = [
        line
        for line in lines[-_SEARCHED_LINES:]
        if _level(line) in (None, "W", "E") and not _NO_EVIDENCE.search(line)
    ]
    for cause in CAUSES:
        if cause.after and not any(re.search(cause.after, line) for line in lines):
            continue
        evidence = _shown_by(cause, suspects)
        if evidence:
            return failure_of(cause, list(dict.fromkeys(evidence))[-_EVIDENCE_LINES:])
    if expert_cache and status in CRASH_STATUSES:
        return failure_of(EXPERT_CACHE_FAILED, tail)
    if status < 0:
        how = f"signal {-status}"
    elif status > 255:
        how = f"status {status:#X}"
    else:
        how = f"status {status}"
    message = f"The engine stopped ({how}) for a reason that Fitroom does not know."
    return FitroomError("engine_crashed", message, Fix.RETRY, "\n".join(tail))


def diagnose_survivor(line: str) -> FitroomError | None:
    """Return the failure if this line says that a running engine can no longer answer."""
    if _level(line) == "E" and not _NO_EVIDENCE.search(line):
        for cause in CAUSES:
            if cause.survives and _shown_by(cause, [line]):
                return failure_of(cause, [line])
    return None


def diagnose_refusal(error: BaseException | None) -> FitroomError | None:
    """Return why Windows would not start the program, by number, as its message is translated."""
    number = getattr(error, "winerror", None)
    return next((failure_of(c, [str(error)]) for c in CAUSES if number in c.windows_errors), None)
