"""Keeps Python's garbage collector from walking a large library again and again as it is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For brief work that makes many lasting objects. Whoever paused it first resumes it."""
    was_enabled = gc.isenabled()
    if was_enabled:  # or a thread that resumes it just now would be undone
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
