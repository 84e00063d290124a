"""Runs blocking work away from the service's event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_own_thread(work: Callable[[], T]) -> T:
    """Return what `work` returns.

    A pool's thread would keep its connection to the store open for ever, and work that hangs on a
    slow drive would use up the pool.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="fitroom-work", daemon=True).start()
    return await asyncio.wrap_future(future)
