"""The measured speeds that plans rest on, for the user to see and to forget."""

from contextlib import suppress
from dataclasses import dataclass

import msgspec

from fitroom.core.calibration import Observation
from fitroom.planning.in_use import counts
from fitroom.storage.workspace import Workspace


@dataclass(frozen=True)
class MeasuredSpeed:
    id: int
    recorded_at: float
    seen: Observation


def measured_speeds(workspace: Workspace) -> list[MeasuredSpeed]:
    """Return the speeds that were measured with any engine, the newest first."""
    speeds = []
    for row in workspace.database.execute(
        "SELECT rowid, recorded_at, value FROM calibration WHERE kind = 'observation' "
        "ORDER BY recorded_at DESC"
    ):
        with suppress(msgspec.DecodeError):  # another version's, which planning ignores too
            seen = msgspec.json.decode(row["value"], type=Observation)
            if counts(seen):
                speeds.append(MeasuredSpeed(row["rowid"], row["recorded_at"], seen))
    return speeds


def forget_speeds(workspace: Workspace, speeds: list[MeasuredSpeed]) -> None:
    with workspace.database.transaction() as connection:
        connection.executemany(
            "DELETE FROM calibration WHERE rowid = ? AND recorded_at = ?",
            [(speed.id, speed.recorded_at) for speed in speeds],
        )
