"""Records the peak memory of an engine while it is being timed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from fitroom.core.errors import FitroomError
from fitroom.core.measurement import DeviceHeld
from fitroom.core.server import Endpoint
from fitroom.hardware.readings import process_memory_mib

_SAMPLE_INTERVAL_S = 0.5


class Served(Protocol):
    @property
    def endpoint(self) -> Endpoint: ...

    @property
    def pid(self) -> int | None: ...

    def held(self) -> tuple[DeviceHeld, ...]: ...


class Peaks:
    def __init__(self, server: Served) -> None:
        self._server = server
        self._devices_mib: dict[str, int] = {}
        self.ram_mib: int | None = None

    @property
    def devices(self) -> tuple[DeviceHeld, ...]:
        return tuple(DeviceHeld(*device) for device in self._devices_mib.items())

    def sample(self) -> None:
        pid = self._server.pid
        ram_mib = process_memory_mib(pid) if pid else None
        if ram_mib:
            self.ram_mib = max(ram_mib, self.ram_mib or 0)
        try:
            held = self._server.held()
        except FitroomError:  # the run itself reports an engine that has gone
            return
        for device in held:
            self._devices_mib[device.id] = max(device.used_mib, self._devices_mib.get(device.id, 0))


@contextmanager
def watching_memory(server: Served) -> Iterator[Peaks]:
    """Sample the server's memory on a thread until the block ends, and once more then."""
    peaks = Peaks(server)
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_SAMPLE_INTERVAL_S):
            peaks.sample()

    thread = threading.Thread(target=watch, name="fitroom-peaks", daemon=True)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()
    peaks.sample()
