"""Hollow models: a real header, followed by a hole as large as the weights."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fitroom.domain.task import Progress, Task
from fitroom.domain.units import MIB
from fitroom.measuring.hollow_content import filling
from fitroom.measuring.hollow_disk import allocated_bytes, extend_with_hole, no_holes
from fitroom.models.gguf.cursor import ByteSource
from fitroom.models.gguf.header import Header, parse_header
from fitroom.transfer.disk import check_room, writing_to

_SLACK_BYTES = 32 * MIB  # file systems allocate in units, and ahead of a writer


@dataclass(frozen=True)
class Hollow:
    path: Path
    header: Header


class _Recording:
    """Keeps the start of a file without gaps, so that its header is fetched only once."""

    def __init__(self, source: ByteSource, task: Task) -> None:
        self.name = source.name
        self.start = bytearray()
        self._source = source
        self._task = task

    @property
    def size_bytes(self) -> int | None:
        return self._source.size_bytes

    def read(self, offset: int, length: int) -> bytes:
        self._task.cancel.check()
        if (missing := offset + length - len(self.start)) > 0:
            self.start += self._source.read(len(self.start), missing)
        return bytes(self.start[offset : offset + length])


def write_hollow(source: ByteSource, path: Path, task: Task) -> Hollow:
    """Every weight is zero until `fill` has run."""
    recording = _Recording(source, task)
    header = parse_header(recording)
    start = recording.read(0, header.data_offset) if header.tensors else bytes(recording.start)
    with writing_to(path.parent), path.open("wb") as file:
        # The engine reads the last tensor's padding too.
        extend_with_hole(file, source.size_bytes or header.size_bytes)
        file.seek(0)
        file.write(start)
    if allocated_bytes(path) > len(start) + _SLACK_BYTES:
        raise no_holes(path.parent)
    return Hollow(path, header)


def fill(files: Sequence[Hollow], has_experts: bool, drafts: bool, task: Task) -> None:
    """Write just enough for tokens to take their usual paths through the model."""
    work = {
        hollow.path: [
            (hollow.header.data_offset + offset, content)
            for tensor, offset in zip(hollow.header.tensors, hollow.header.offsets, strict=True)
            if (content := filling(tensor, has_experts, drafts))
        ]
        for hollow in files
    }
    total_bytes = sum(content.size_bytes for parts in work.values() for _, content in parts)
    folder, done_bytes = files[0].path.parent, 0
    check_room(folder, total_bytes, "The try-on")
    for path, parts in work.items():
        with writing_to(folder), path.open("r+b") as file:
            for offset, content in parts:
                file.seek(offset)
                for chunk in content.chunks():
                    task.cancel.check()
                    done_bytes += file.write(chunk)
                    task.report(Progress("Making a hollow copy", done_bytes, total_bytes))
            file.flush()
            os.fsync(file.fileno())  # or the system would write it out during the timing
