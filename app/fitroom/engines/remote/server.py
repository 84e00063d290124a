"""A server that speaks OpenAI's protocol and is not ours: on another computer, or hosted."""

import re
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from fitroom.core.cancel import Cancel
from fitroom.core.errors import FitroomError
from fitroom.core.measurement import DeviceHeld
from fitroom.core.server import Activity, Endpoint
from fitroom.core.task import Task
from fitroom.net.json_api import JsonApi
from fitroom.process.log import EngineLog

MAX_MODELS = 10_000
_DIALECTS = {"llamacpp": "llama.cpp", "vllm": "vllm", "library": "ollama"}  # by `owned_by`
_ROUTE = re.compile(r"/(chat/completions|completions|models)$")
_FINAL = ("unauthorized", "cancelled")  # failures that count even on an optional route
_VERSIONED = re.compile(r"/v\d")


@dataclass(frozen=True)
class RemoteModel:
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None  # vLLM's word
    context_length: int | None = None  # most providers'

    @property
    def context(self) -> int | None:
        return self.max_model_len or self.context_length


@dataclass(frozen=True)
class _Listing:
    data: tuple[RemoteModel, ...] | None


@dataclass(frozen=True)
class _Slot:
    n_ctx: int | None = None


@dataclass(frozen=True)
class _Properties:
    default_generation_settings: _Slot = field(default_factory=_Slot)
    modalities: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class RemoteInfo:
    address: str  # where it answered
    models: tuple[RemoteModel, ...] = ()
    dialect: str = "openai"
    vision: bool | None = None


def api_address(text: str) -> str:
    """Return the base URL of /chat/completions, from any URL that a provider's page shows."""
    try:
        parts = urlsplit(text.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or len(text) > 2000 or re.search(r"[\s\\\x00-\x1f]", text.strip()):
        message = "That is not a server's address. Give one such as http://192.168.1.20:8080."
        raise FitroomError("bad_address", message)
    if "@" in parts.netloc or parts.query:
        message = (
            "Leave keys and anything after a ? out of the address. Store the key on the Engines "
            "page or with `fitroom engine add URL --key`, or set FITROOM_REMOTE_KEY."
        )
        raise FitroomError("bad_address", message)
    path = _ROUTE.sub("", parts.path.rstrip("/"))
    if not _VERSIONED.search(path):
        path += "/v1"
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


def endpoint_at(address: str, key: str, model: str, dialect: str) -> Endpoint:
    path = "/v1" if address.endswith("/v1") else urlsplit(address).path
    return Endpoint(address.removesuffix(path), key, model, dialect, path)


def connect(address: str, key: str, cancel: Cancel) -> RemoteInfo:
    """Ask a server what it serves, which also tests the key. No text of the user's is sent."""
    api = JsonApi(address, "The server", key)
    root = replace(api, url=address.removesuffix("/v1"))
    try:
        models = _models(api, cancel)
    except FitroomError as error:
        if error.code != "not_found":
            raise
        try:  # some servers have no version in their routes
            return RemoteInfo(root.url, _models(root, cancel))
        except FitroomError as error:
            if error.code in _FINAL:
                raise
        return RemoteInfo(address)  # and some keep no list
    dialect = _DIALECTS.get(models[0].owned_by or "", "openai") if models else "openai"
    if dialect != "llama.cpp":
        return RemoteInfo(address, models, dialect)
    # Its list may need no key, and gives the model's longest context, not the one in use.
    try:
        properties = root.get("/props", _Properties, cancel)
    except FitroomError as error:
        if error.code in _FINAL:
            raise
        properties = _Properties()
    context = properties.default_generation_settings.n_ctx
    models = tuple(replace(model, context_length=context) for model in models)
    return RemoteInfo(address, models, dialect, properties.modalities.get("vision"))


def _models(api: JsonApi, cancel: Cancel) -> tuple[RemoteModel, ...]:
    body = api.fetch("/models", cancel)
    if body.lstrip().startswith(b"["):  # some providers send the bare list
        return api.decode(body, tuple[RemoteModel, ...])[:MAX_MODELS]
    return (api.decode(body, _Listing).data or ())[:MAX_MODELS]


@dataclass
class RemoteServer:
    """A server that runs without us. It is never polled, since a provider may count requests."""

    endpoint: Endpoint
    log: EngineLog
    pid: None = None
    argv: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()

    def wait_until_ready(self, task: Task) -> None:
        self.log.hide(self.endpoint.api_key)
        self.log.write(f"Using {self.endpoint.model} at {self.endpoint.api_url}")

    def failure(self, task: Task) -> None:
        return None

    def activity(self) -> Activity:
        return Activity()

    def held(self) -> tuple[DeviceHeld, ...]:
        return ()

    def stop(self) -> None:
        pass
