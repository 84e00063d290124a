"""A disk cache of GGUF headers read from a hub, and of the landmarks for skipping vocabularies."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fitroom.core.model import ModelFile
from fitroom.models.gguf.header import Header, Landmark, Skipped
from fitroom.storage.files import write_atomically

T = TypeVar("T")
_MAX_LANDMARKS = 200
_log = logging.getLogger(__name__)


class HeaderCache:
    """Keeps headers by their file's checksum. An unreadable or unwritable entry is only a miss."""

    def __init__(self, cache_folder: Path) -> None:
        self._folder = cache_folder / "headers-1"
        self._saved = _load(self._folder / "landmarks", dict[str, Landmark]) or {}
        self.landmarks = dict(self._saved)

    def get(self, file: ModelFile) -> Header | None:
        path = self._path(file)
        header = _load(path, Header) if path else None
        if header is None:
            return None
        metadata = {key: _restored(value) for key, value in header.metadata.items()}
        return replace(header, name=file.name, metadata=metadata)

    def put(self, file: ModelFile, header: Header) -> None:
        path = self._path(file)
        if path:
            _save(path, header)

    def save_landmarks(self) -> None:
        landmarks = self.landmarks.copy()
        if landmarks != self._saved:
            self._saved = landmarks
            _save(self._folder / "landmarks", dict(list(landmarks.items())[-_MAX_LANDMARKS:]))

    def _path(self, file: ModelFile) -> Path | None:
        if file.sha256:
            identity = file.sha256
        elif file.revision is not None and len(file.revision) == 40:
            # A mirror may give no checksum, but a commit fixes a file's content as well.
            identity = f"{file.repo}@{file.revision}/{file.name}"
        else:
            return None
        return self._folder / hashlib.sha256(identity.encode()).hexdigest()


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_restored, value))
    return Skipped(value.get("length", 0)) if isinstance(value, dict) else value


def _load(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def _save(path: Path, value: object) -> None:
    try:
        write_atomically(path, msgspec.msgpack.encode(value))
    except OSError as error:
        _log.warning("Cannot cache a header: %s", error)
