"""Ties each name in an embedding request to the first model that answered to it, for good.

Vectors of two models cannot be compared, and a client's index does not notice when they mix.
The methods here block.
"""

import hashlib
import os
import threading
from functools import lru_cache
from pathlib import Path

import msgspec

from fitroom.core.errors import FitroomError
from fitroom.core.model import Model
from fitroom.storage.files import read_json, write_atomically

_SAMPLES = 16
_SAMPLE_BYTES = 16_384


class Tie(msgspec.Struct):
    id: str
    fingerprint: str


class EmbeddingNames:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()

    def get(self, name: str) -> Tie | None:
        return self._read().get(name)

    def tie(self, name: str, model_id: str, model: Model) -> Tie:
        """Store the tie, unless another request has just made one, and return the one in force."""
        with self._lock:
            ties = self._read()
            if name not in ties:
                ties[name] = Tie(model_id, fingerprint(model))
                write_atomically(self._path, msgspec.json.format(msgspec.json.encode(ties)))
            return ties[name]

    def _read(self) -> dict[str, Tie]:
        if not self._path.exists():
            return {}
        try:
            return msgspec.convert(read_json(self._path), dict[str, Tie])
        except ValueError as error:
            message = (
                f"{self._path} cannot be read: {error}. It says which model made each client's "
                "vectors. Correct it, or delete it and build your indexes again."
            )
            raise FitroomError("bad_settings", message) from error


def fingerprint(model: Model) -> str:
    """Return a short text that changes when other weights are put in the model's place."""
    if model.path is None or not model.path.is_file():
        return model.ref
    status = model.path.stat()
    return _sampled(model.path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=32)
def _sampled(path: Path, size_bytes: int, modified_ns: int) -> str:
    digest = hashlib.sha256(str(size_bytes).encode())
    with path.open("rb") as file:
        for place in range(_SAMPLES + 1):
            file.seek(max(size_bytes - _SAMPLE_BYTES, 0) * place // _SAMPLES, os.SEEK_SET)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
