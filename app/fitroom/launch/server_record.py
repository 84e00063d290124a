"""How the Fitrooms of one data folder find each other's servers."""

import os
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil

from fitroom.storage.files import write_atomically
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class ServerRecord:
    url: str
    control_key: str = field(repr=False)  # for this run only; clients' key cannot stop a server
    pid: int
    process_started: float
    opened_at: float

    @property
    def is_alive(self) -> bool:
        """A killed server's port may be another program's by now, which must not get the key."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.process_started) < 2
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False


def write_record(workspace: Workspace, url: str, control_key: str, opened_at: float) -> Path:
    record = ServerRecord(url, control_key, os.getpid(), psutil.Process().create_time(), opened_at)
    path = workspace.locks / "servers" / f"{uuid.uuid4().hex}.json"
    with suppress(OSError):  # on a full disk it serves all the same, unseen by other terminals
        write_atomically(path, msgspec.json.encode(record))
    return path


def live_records(workspace: Workspace) -> list[ServerRecord]:
    """The oldest first."""
    records = []
    for path in (workspace.locks / "servers").glob("*.json"):
        with suppress(OSError, ValueError):
            record = msgspec.json.decode(path.read_bytes(), type=ServerRecord)
            if record.is_alive:
                records.append(record)
            else:
                path.unlink()
    return sorted(records, key=lambda record: record.opened_at)
