"""The latest snapshot of something that changes, and the listeners who want to know."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Feed(Generic[T]):
    def __init__(self, value: T) -> None:
        self._value = value
        self._lock = threading.RLock()
        self._listeners: list[Callable[[T], object]] = []

    @property
    def value(self) -> T:
        return self._value

    def publish(self, value: T) -> None:
        """Call every listener on this thread, in order. Listeners must not block."""
        with self._lock:
            self._value = value
            for listener in list(self._listeners):
                listener(value)

    def subscribe(self, listener: Callable[[T], object]) -> Callable[[], None]:
        """Return the function that unsubscribes."""
        with self._lock:
            self._listeners.append(listener)

        def unsubscribe() -> None:
            with self._lock:
                if listener in self._listeners:
                    self._listeners.remove(listener)

        return unsubscribe
