"""Keeps Python's garbage collector from walking a large library again and again as it is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector during brief work that creates many long-lived objects.

    If pauses overlap, the one that disabled the collector enables it again.
    """
    was_enabled = gc.isenabled()
    if was_enabled:  # disabling it regardless could undo another thread's resume
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
