"""Ollama's own HTTP API: its models, pulling, importing, loading and unloading."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.task import Progress, Task
from fitroom.net.disk import read_chunks
from fitroom.net.json_api import JsonApi
from fitroom.net.pace import SpeedMeter

_SLOW_S = 1800  # it says nothing while it verifies or loads tens of gigabytes
# What Ollama says, and what that means.
_CAUSES = (
    (
        r"missing attn_qkv/attn_gate",
        "engine_too_old",
        "This Ollama cannot load a file that has an MTP head. Use the same quant from a "
        "repository without MTP, a newer Ollama, or llama.cpp.",
    ),
    (
        r"unknown model architecture|newer version of Ollama|not supported by your version",
        "engine_too_old",
        "This Ollama is too old for the model.",
    ),
    (r"requires more system memory", "out_of_ram", "Ollama has too little RAM for the model."),
    (
        r"out of memory|unable to allocate|memory layout cannot be allocated",
        "out_of_gpu_memory",
        "The GPU ran out of memory under Ollama. Try a shorter context.",
    ),
    (r"no space left|not enough space", "disk_full", "The disk with Ollama's models is full."),
    (r"file does not exist|not found", "unknown_model", "Ollama has no model of that name."),
    (r"invalid model name", "unknown_model", "That is not a name that Ollama takes."),
    (r"dial tcp|no such host|TLS handshake", "offline", "Ollama cannot reach its registry."),
)


@dataclass(frozen=True)
class Details:
    quantization_level: str = ""
    parameter_size: str = ""


@dataclass(frozen=True)
class OllamaModel:
    name: str
    size: int = 0
    size_vram: int = 0  # only while it is loaded
    digest: str = ""
    details: Details = field(default_factory=Details)
    remote_host: str = ""  # set for a model that Ollama passes on to its cloud


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Description:
    model_info: dict[str, Any] | None = None
    tensors: tuple[TensorInfo, ...] = ()
    capabilities: tuple[str, ...] = ()
    remote_host: str = ""


@dataclass(frozen=True)
class _Models:
    models: tuple[OllamaModel, ...] | None


@dataclass(frozen=True)
class _Version:
    version: str


@dataclass(frozen=True)
class _Status:
    status: str = ""
    digest: str = ""
    total: int = 0
    completed: int = 0
    error: str = ""


def diagnose(said: str) -> FitroomError:
    """Turn one of Ollama's error messages into an error for the user."""
    for pattern, code, message in _CAUSES:
        if re.search(pattern, said):
            return FitroomError(code, message, detail=said[:600])
    return FitroomError("ollama_failed", f"Ollama says: {said.strip()[:600]}", Fix.RETRY)


@contextmanager
def _diagnosing() -> Iterator[None]:
    try:
        yield
    except FitroomError as error:
        if error.code in ("server_error", "not_found") and error.detail:
            raise diagnose(error.detail) from error
        raise


class OllamaApi:
    def __init__(self, url: str, timeout_s: float = 20) -> None:
        self.url = url
        self._api = JsonApi(url, "Ollama", timeout_s=timeout_s)
        self._slow = replace(self._api, timeout_s=_SLOW_S)

    def version(self, cancel: Cancel) -> str:
        return self._api.get("/api/version", _Version, cancel).version

    def models(self, cancel: Cancel) -> tuple[OllamaModel, ...]:
        return self._api.get("/api/tags", _Models, cancel).models or ()

    def loaded(self, cancel: Cancel) -> tuple[OllamaModel, ...]:
        return self._api.get("/api/ps", _Models, cancel).models or ()

    def find(self, name: str, cancel: Cancel) -> OllamaModel | None:
        spellings = (name.casefold(), f"{name.casefold()}:latest")
        return next((m for m in self.models(cancel) if m.name.casefold() in spellings), None)

    def describe(self, name: str, cancel: Cancel) -> Description:
        with _diagnosing():
            return self._api.post(
                "/api/show", {"model": name, "verbose": True}, Description, cancel
            )

    def pull(self, name: str, task: Task) -> None:
        task.report(Progress(f"Asking Ollama for {name}"))
        meter = SpeedMeter(task, f"Downloading {name} with Ollama")
        layers = {}
        body = {"model": name, "insecure": name.startswith("http://")}  # a registry of one's own
        for status in self._statuses("/api/pull", body, task.cancel):
            if status.total:
                layers[status.digest] = status
                parts = layers.values()
                meter.show(sum(p.completed for p in parts), sum(p.total for p in parts))
            elif status.status.startswith("verifying"):
                task.report(Progress(f"Ollama is checking {name}"))

    def has_blob(self, sha256: str, cancel: Cancel) -> bool:
        try:
            self._api.fetch(f"/api/blobs/sha256:{sha256}", cancel, "HEAD")
        except FitroomError as error:
            if error.code != "not_found":
                raise
            return False
        return True

    def upload(self, path: Path, sha256: str, task: Task) -> None:
        chunks = read_chunks(path, task, "Copying the model to Ollama")
        with _diagnosing():
            self._slow.fetch(f"/api/blobs/sha256:{sha256}", task.cancel, "POST", data=chunks)

    def create(self, name: str, recipe: Mapping[str, Any], cancel: Cancel) -> None:
        for _ in self._statuses("/api/create", {"model": name, **recipe}, cancel):
            pass

    def delete(self, name: str, cancel: Cancel) -> None:
        with _diagnosing():
            self._api.fetch("/api/delete", cancel, "DELETE", json={"model": name})

    def load(self, name: str, cancel: Cancel, keep_seconds: int | None = None) -> None:
        """Load a model for `keep_seconds`. None uses the daemon's setting, and 0 unloads it."""
        body = {"model": name, "stream": False, "keep_alive": keep_seconds}
        with _diagnosing():
            api = self._api if keep_seconds == 0 else self._slow
            api.fetch("/api/generate", cancel, "POST", json=body)

    def _statuses(self, route: str, body: object, cancel: Cancel) -> Iterator[_Status]:
        last = _Status()
        with _diagnosing():
            for last in self._slow.stream(route, body, _Status, cancel):
                if last.error:
                    raise diagnose(last.error)
                yield last
        if last.status != "success":
            raise FitroomError("stream_cut", "Ollama stopped before it had finished.", Fix.RETRY)
