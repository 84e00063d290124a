"""Sparse files: ones whose unwritten parts read as zeros and take no room."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

from fitroom.domain.errors import FitroomError
from fitroom.domain.units import MIB

_PROBE_BYTES = 64 * MIB  # APFS fills in gaps of less than 16 MiB


def require_holes(folder: Path) -> None:
    """Find out with a small file: where there are no holes, a large one would be written out."""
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
