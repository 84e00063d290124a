"""A token through which one thread stops another's work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fitroom.core.errors import Cancelled


class Cancel:
    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.RLock()  # re-entrant, because a signal handler may cancel
        self._callbacks: list[Callable[[], object]] = []

    @property
    def requested(self) -> bool:
        return self._event.is_set()

    def request(self) -> None:
        with self._lock:
            self._event.set()
            callbacks = list(self._callbacks)
        for callback in callbacks:
            callback()

    def check(self) -> None:
        if self.requested:
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        """Wait, and raise Cancelled as soon as that is requested."""
        if self._event.wait(seconds):
            raise Cancelled

    @contextmanager
    def calling(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Call `interrupt`, which must not block, if the block is cancelled."""
        with self._lock:
            self.check()
            self._callbacks.append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(interrupt)
