"""How clients find the service of a data folder.

The service holds a file lock for as long as it lives, and the system frees it if the service is
killed. So no clock and no process number has to be trusted.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class Address:
    port: int
    key: str = field(repr=False)  # It lasts for one run. The API key cannot control the service.
    pid: int = 0

    def to_line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> "Address | None":
        try:
            return msgspec.json.decode(line, type=cls)
        except ValueError:
            return None


def service_lock(workspace: Workspace) -> FileLock:
    return FileLock(workspace.locks / "service.lock", thread_local=False)


def is_running(workspace: Workspace) -> bool:
    if not workspace.locks.is_dir():
        return False
    try:
        with service_lock(workspace).acquire(blocking=False):
            return False
    except Timeout:
        return True


def read_address(workspace: Workspace) -> Address | None:
    try:
        return Address.from_line(_path(workspace).read_bytes())
    except OSError:
        return None


def publish_address(workspace: Workspace, address: Address) -> None:
    """On a full disk only the client that started the service learns its address."""
    with suppress(OSError):
        write_atomically(_path(workspace), address.to_line())


def withdraw_address(workspace: Workspace) -> None:
    with suppress(OSError):  # Windows refuses while a client is reading it.
        _path(workspace).unlink()


def _path(workspace: Workspace) -> Path:
    return workspace.locks / "service.json"
