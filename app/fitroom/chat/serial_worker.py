"""A thread that runs steps in order, and batches the saves of what the user types."""

import queue
import threading
import time
from collections.abc import Callable, Hashable

Step = Callable[[], object]
_TYPING_SAVED_AFTER_S = 0.7


class SerialWorker:
    def __init__(self, first: Step, on_failure: Callable[[Exception], object]) -> None:
        self._on_failure = on_failure
        self._queue: queue.SimpleQueue[tuple[Step | None, bool]] = queue.SimpleQueue()
        self._queue.put((first, False))
        self._unsaved: dict[Hashable, Step] = {}
        self._save_at = 0.0
        self._thread = threading.Thread(target=self._serve, name="fitroom-chats", daemon=True)
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            if self._thread.ident is None:
                self._thread.start()

    def do(self, step: Step, typing: bool = False) -> None:
        """Queue a step. Pending saves run before it, unless the step is only more `typing`."""
        self._queue.put((step, typing))
        self.start()

    def close(self) -> None:
        """Wait until every earlier step and every pending save is done, and stop the thread."""
        if self._thread.is_alive():
            self._queue.put((None, False))
            self._thread.join()

    # Only steps may call the next two methods.

    def save_soon(self, what: Hashable, save: Step) -> None:
        """Run `save` after a short delay. It replaces a pending save with the same key."""
        if not self._unsaved:
            self._save_at = time.monotonic() + _TYPING_SAVED_AFTER_S
        self._unsaved[what] = save

    def forget_unsaved(self) -> None:
        self._unsaved.clear()

    def _serve(self) -> None:
        while True:
            wait_s = max(self._save_at - time.monotonic(), 0) if self._unsaved else None
            try:
                step, typing = self._queue.get(timeout=wait_s)
            except queue.Empty:
                self._save()
                continue
            if not typing:
                self._save()
            if step is None:
                return
            self._try(step)

    def _save(self) -> None:
        while self._unsaved:
            _, save = self._unsaved.popitem()
            self._try(save)

    def _try(self, step: Step) -> None:
        try:
            step()
        except Exception as error:
            self._on_failure(error)
