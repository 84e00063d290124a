"""The programs that are running on this computer."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class RunningProgram:
    """What the system does not let us read is empty."""

    pid: int
    name: str
    executable: str
    arguments: tuple[str, ...]


def running_programs() -> Iterator[RunningProgram]:
    import psutil

    for process in psutil.process_iter():
        try:
            facts = process.as_dict(["name", "exe", "cmdline"])
        except (psutil.Error, OSError):  # On Windows, one that is just ending raises OSError.
            continue
        yield RunningProgram(
            process.pid, facts["name"] or "", facts["exe"] or "", tuple(facts["cmdline"] or ())
        )
