"""Hollow models: a real header, followed by a hole as large as the weights.

The file is sparse, so the hole reads as zeros and takes no room. Arithmetic on zeros takes as long
as on weights. But in a mixture of experts every token would reach the same few experts, which would
then sit in the processor's cache. So the few tensors that steer the routing are filled in.
"""

import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from fitroom.core.errors import FitroomError
from fitroom.core.shape import Tensor
from fitroom.core.task import Progress, Task
from fitroom.core.units import MIB
from fitroom.models.gguf.cursor import ByteSource
from fitroom.models.gguf.header import Header, parse_header
from fitroom.models.gguf.types import BY_NAME
from fitroom.net.disk import check_room, writing_to

_SLACK_BYTES = 32 * MIB  # file systems allocate in units, and ahead of a writer
_PROBE_BYTES = 64 * MIB  # APFS fills in gaps of less than 16 MiB
_CHUNK_BYTES = 8 << 20
_DRAFTED_ROWS = 4096
_FLOATS = ("F32", "F16", "BF16")
# Any two of these bytes make a small, finite float16, so every block's scale is sound.
_SMALL_SCALES = bytes(byte & 0x8F | 4 for byte in range(256))
_MXFP4_SCALE = 120  # 2⁻⁷

_ONES = re.compile(r"(norm.*|scale|rope_\w+)\.weight$|\.scale$")
_ROUTING = re.compile(r"^token_embd\.weight$|\.ffn_gate_inp\.weight$")
_DRAFTING = re.compile(r"\.nextn\.(eh_proj|embed_tokens)\.weight$")
_OUTPUT = re.compile(r"^output\.weight$|\.nextn\.shared_head_head\.weight$")


@dataclass(frozen=True)
class Hollow:
    path: Path
    header: Header


@dataclass(frozen=True)
class Filling:
    """What is written at the start of a tensor: noise, or one value repeated."""

    tensor: Tensor
    size_bytes: int
    value: float | None = None

    def chunks(self) -> Iterator[bytes]:
        kind = BY_NAME.get(self.tensor.type)
        block_bytes = kind.block_bytes if kind else 1
        chunk = self._chunk(min(self.size_bytes, _CHUNK_BYTES) // block_bytes, block_bytes)
        for start in range(0, self.size_bytes, len(chunk)):
            yield chunk[: self.size_bytes - start]

    def _chunk(self, blocks: int, block_bytes: int) -> bytes:
        rng = np.random.default_rng(zlib.crc32(self.tensor.name.encode()))
        if self.value is not None:
            return _encode(np.full(blocks, self.value, np.float32), self.tensor.type)
        if self.tensor.type in _FLOATS:
            return _encode(rng.standard_normal(blocks, np.float32) / 50, self.tensor.type)
        noise = bytearray(rng.bytes(blocks * block_bytes).translate(_SMALL_SCALES))
        if self.tensor.type == "MXFP4":
            noise[::block_bytes] = bytes([_MXFP4_SCALE]) * blocks
        return bytes(noise)


class _RecordingSource:
    """Keeps the start of a file as it is read, so that its header is fetched only once."""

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
        missing = offset + length - len(self.start)
        if missing > 0:
            self.start += self._source.read(len(self.start), missing)
        return bytes(self.start[offset : offset + length])


def write_hollow(source: ByteSource, path: Path, task: Task) -> Hollow:
    """Write a sparse copy of a model that has only its header.

    Every weight is zero until `fill` has run.
    """
    recording = _RecordingSource(source, task)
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
    work = {hollow.path: _fillings(hollow, has_experts, drafts) for hollow in files}
    total_bytes = sum(content.size_bytes for parts in work.values() for _, content in parts)
    folder = files[0].path.parent
    done_bytes = 0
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


def _fillings(hollow: Hollow, has_experts: bool, drafts: bool) -> list[tuple[int, Filling]]:
    """Return what to write into a file, each part with its offset."""
    header = hollow.header
    parts = []
    for tensor, offset in zip(header.tensors, header.offsets, strict=True):
        content = filling(tensor, has_experts, drafts)
        if content:
            parts.append((header.data_offset + offset, content))
    return parts


def filling(tensor: Tensor, has_experts: bool, drafts: bool) -> Filling | None:
    """Return what to write into a tensor, or None if it can stay zero."""
    name = tensor.name
    size_bytes = tensor.size_bytes
    if not size_bytes:
        return None
    if tensor.type in _FLOATS and _ONES.search(name):
        return Filling(tensor, size_bytes, 1.0)
    if tensor.type in _FLOATS and name.endswith(".ssm_a"):
        return Filling(tensor, size_bytes, -1.0)  # a state that decays
    if has_experts and (_ROUTING.search(name) or (drafts and _DRAFTING.search(name))):
        return Filling(tensor, size_bytes)
    if has_experts and drafts and _OUTPUT.search(name) and tensor.dims:
        # A draft is the likeliest token, so some logits must differ, or it is always the same.
        rows = tensor.dims[-1]
        return Filling(tensor, size_bytes // rows * min(rows, _DRAFTED_ROWS)) if rows else None
    return None


def _encode(values: NDArray[np.floating], kind: str) -> bytes:
    if kind == "BF16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype("<f4" if kind == "F32" else "<f2").tobytes()


def require_holes(folder: Path) -> None:
    """Raise FitroomError unless the folder supports sparse files.

    The test uses a small file, because without that support a large one would be written out in
    full.
    """
    probe = folder / "probe"
    try:
        with probe.open("wb") as file:
            extend_with_hole(file, _PROBE_BYTES)
            file.seek(_PROBE_BYTES - 1)
            file.write(b"\1")
            file.flush()
            os.fsync(file.fileno())
        if allocated_bytes(probe) > _PROBE_BYTES // 2:
            raise no_holes(folder)
    finally:
        probe.unlink(missing_ok=True)


def no_holes(folder: Path) -> FitroomError:
    """Return the error for a folder whose file system has no sparse files."""
    return FitroomError(
        "no_sparse_files",
        f"Try on needs sparse files, and the file system of {folder} has none (FAT, exFAT, HFS+ "
        "and some network drives do not). Set FITROOM_HOME to a folder on another drive, or "
        "download the model and measure it.",
    )


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _FSCTL_SET_SPARSE = 0x900C4
    _FILE_STANDARD_INFO = 1
    _INVALID_FILE_SIZE = 0xFFFFFFFF
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.GetCompressedFileSizeW.restype = wintypes.DWORD

    def extend_with_hole(file: BinaryIO, size_bytes: int) -> None:
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
        returned = ctypes.byref(wintypes.DWORD())
        if not _kernel.DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, returned, None):
            raise no_holes(Path(file.name).parent)
        # Not truncate(): the C runtime extends a file by writing zeros, which fills the hole.
        file.seek(size_bytes - 1)
        file.write(b"\0")
        file.flush()

    def allocated_bytes(path: Path) -> int:
        high = wintypes.DWORD()
        ctypes.set_last_error(0)
        low: int = _kernel.GetCompressedFileSizeW(str(path), ctypes.byref(high))
        if low == _INVALID_FILE_SIZE and ctypes.get_last_error():
            raise ctypes.WinError(ctypes.get_last_error())
        # Some file systems count holes in the figure above, and leave them out of this one.
        standard = (ctypes.c_int64 * 3)()  # FILE_STANDARD_INFO, which starts with the allocation
        with path.open("rb") as file:
            handle = wintypes.HANDLE(msvcrt.get_osfhandle(file.fileno()))
            known = _kernel.GetFileInformationByHandleEx(
                handle, _FILE_STANDARD_INFO, standard, ctypes.sizeof(standard)
            )
        stored = high.value << 32 | low
        return min(stored, standard[0] or stored) if known else stored

else:

    def extend_with_hole(file: BinaryIO, size_bytes: int) -> None:
        file.truncate(size_bytes)

    def allocated_bytes(path: Path) -> int:
        return path.stat().st_blocks * 512
