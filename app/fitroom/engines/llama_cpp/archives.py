"""Unpacks a release's archive so that nothing in it can reach outside its folder."""

import gzip
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from fitroom.core import units
from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError

MAX_ENTRIES = 20_000
MAX_UNPACKED_BYTES = 8_000_000_000  # the largest release, with CUDA's libraries, is under 2 GB
_MAX_LINK_BYTES = 4096
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    KeyError,
    RuntimeError,
    ValueError,
)


class _Refused(Exception):
    pass


@dataclass(frozen=True)
class _Member:
    name: str
    size_bytes: int
    executable: bool
    link: str | None
    open: Callable[[], IO[bytes] | None]


def unpack(archive: Path, folder: Path, cancel: Cancel) -> None:
    """Unpack a .zip or a .tar.gz into an empty folder, keeping its symlinks."""
    try:
        _unpack(archive, folder.resolve(), cancel)
    except _Refused as refusal:
        raise FitroomError("bad_archive", f"{archive.name} is not unpacked: {refusal}.") from None
    except _DAMAGE as error:
        message = f"{archive.name} is damaged, or is not a .zip or .tar.gz archive."
        raise FitroomError("bad_archive", message) from error


def _unpack(archive: Path, folder: Path, cancel: Cancel) -> None:
    links: dict[Path, str] = {}
    total_bytes = 0
    entries = _zip_entries if zipfile.is_zipfile(archive) else _tar_entries
    for count, entry in enumerate(entries(archive), 1):
        total_bytes += entry.size_bytes if entry else 0
        if count > MAX_ENTRIES or total_bytes > MAX_UNPACKED_BYTES:
            limit = f"{MAX_ENTRIES:,} files or {units.file_size(MAX_UNPACKED_BYTES)}"
            raise _Refused(f"it holds more than {limit}")
        if entry and entry.link is not None:
            links[_place(folder, entry.name)] = entry.link
        elif entry:
            _write(entry, _place(folder, entry.name), cancel)
    # Links come last, so that no file is written through one. A later link can change where an
    # earlier one leads, so they are all checked again at the end.
    for path, target in links.items():
        _keep_inside(folder, path.parent)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)
    for path in links:
        _keep_inside(folder, path)


def _place(folder: Path, name: str) -> Path:
    path = PureWindowsPath(name)  # takes either slash, and knows drives
    if path.anchor or ":" in name or any(not part.strip(". ") for part in path.parts):
        raise _Refused(f"“{name[:100]}” would lie outside the engine's folder")
    return folder.joinpath(*path.parts)


def _keep_inside(folder: Path, path: Path) -> None:
    if not path.resolve().is_relative_to(folder):
        raise _Refused(f"the link “{path.name[:100]}” leads outside the engine's folder")


def _write(entry: _Member, path: Path, cancel: Cancel) -> None:
    source = entry.open()
    if source is None:
        raise _Refused(f"“{entry.name[:100]}” is not a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with source, path.open("wb") as file:
        while piece := source.read(1 << 20):
            cancel.check()
            file.write(piece)
    path.chmod(0o755 if entry.executable else 0o644)


def _tar_entries(archive: Path) -> Iterator[_Member | None]:
    """Yield each member, or None for a folder, which is made when something is put in it."""
    with tarfile.open(archive) as tar:
        sizes: dict[str, int] = {}
        for member in tar:
            sizes[member.name] = sizes.get(member.linkname, 0) if member.islnk() else member.size
            link = member.linkname if member.issym() else None
            opener = partial(tar.extractfile, member)
            entry = _Member(
                member.name, sizes[member.name], bool(member.mode & 0o100), link, opener
            )
            yield None if member.isdir() else entry


def _zip_entries(archive: Path) -> Iterator[_Member | None]:
    with zipfile.ZipFile(archive) as bundle:
        for member in bundle.infolist():
            mode = member.external_attr >> 16
            link = None
            if stat.S_ISLNK(mode) and member.file_size <= _MAX_LINK_BYTES:
                link = bundle.read(member).decode(errors="replace")
            executable = bool(mode & 0o100) or not mode  # one made on Windows has no modes
            opener = partial(bundle.open, member)
            entry = _Member(member.filename, member.file_size, executable, link, opener)
            yield None if member.is_dir() else entry
