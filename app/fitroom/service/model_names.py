"""The ids by which requests name models. It downloads nothing, and its methods may block."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec

from fitroom.core.errors import FitroomError
from fitroom.core.model import Model
from fitroom.core.task import Task
from fitroom.launch.request import Request, last_request
from fitroom.models.library.collection import list_library
from fitroom.models.library.find_local import local_model
from fitroom.storage.files import read_json, write_atomically
from fitroom.storage.home_paths import from_stored, to_stored
from fitroom.storage.workspace import Workspace

_UNKNOWN_FOR_S = 30  # agents send a name of their own with every request
_MAX_UNKNOWN = 256


@dataclass(frozen=True)
class NamedModel:
    id: str
    model: Model
    embeds: bool


class ModelNames:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lock = threading.Lock()
        self._ids: dict[str, str] = {}  # By ref.
        self._library: dict[str, NamedModel] = {}
        self._ran: dict[str, NamedModel] = {}  # These need not be in the library.
        self._unknown: dict[str, float] = {}

    def id_of(self, model: Model) -> str:
        return self._ids.get(model.ref) or _plain_id(model)

    def get(self, model_id: str) -> NamedModel | None:
        return self._ran.get(model_id) or self._library.get(model_id)

    def assign(self, model: Model) -> str:
        """Return the model's id, and store it if it is new."""
        self._assign([model])
        return self.id_of(model)

    def remember(self, named: NamedModel) -> None:
        """Let requests name a model that the user has run."""
        self._ran = self._ran | {named.id: named}

    def listed(self) -> list[NamedModel]:
        entries = [e for e in list_library(self._workspace, Task()).entries if e.status == "ready"]
        self._assign([entry.model for entry in entries])
        named = (NamedModel(self.id_of(e.model), e.model, e.embeds) for e in entries)
        self._library = {each.id: each for each in named}
        ran = {id: each for id, each in self._ran.items() if not _is_deleted(each.model)}
        return sorted((self._library | ran).values(), key=lambda each: each.id)

    def find(self, name: str) -> NamedModel | None:
        """Find a model by its id, its ref, or its name where that has one quant."""
        found = self._match(name)
        if found:
            return found
        if time.monotonic() < self._unknown.get(name, 0):
            return None
        self.listed()
        earlier = self._unknown if len(self._unknown) < _MAX_UNKNOWN else {}
        self._unknown = earlier | {name: time.monotonic() + _UNKNOWN_FOR_S}
        return self._match(name)

    def default(self) -> tuple[NamedModel, Request]:
        """Return what `fitroom` means before the user chooses: the last model, or the only one."""
        chat_models = [each for each in self.listed() if not each.embeds]
        last = last_request(self._workspace)
        found = last and self._still_here(last)
        if last and found:
            return found, last
        if len(chat_models) == 1:
            return chat_models[0], Request(chat_models[0].model.ref)
        some = ", ".join(each.id for each in chat_models[:5])
        cure = f"Name one, such as {some}." if some else "Get one with `fitroom pull`."
        raise FitroomError("model_not_found", f"No model is loaded. {cure}")

    def has_last_run(self) -> bool:
        last = last_request(self._workspace)
        return last is not None and self._still_here(last) is not None

    def _still_here(self, last: Request) -> NamedModel | None:
        found = self._match(last.ref)
        with suppress(FitroomError, OSError):
            if found is None and Path(last.ref).is_file():
                model = local_model(self._workspace, Path(last.ref), Task())
                found = NamedModel(self.assign(model), model, embeds=False)
                self.remember(found)
        return found

    def _match(self, name: str) -> NamedModel | None:
        known = self._library | self._ran
        word = name.strip().casefold()
        if word in known:
            return known[word]
        for same in (
            [each for each in known.values() if word == each.model.ref.casefold()],
            [each for each in known.values() if word == each.id.partition(":")[0]],
        ):
            if len(same) == 1:
                return same[0]
        return None

    def _assign(self, models: list[Model]) -> None:
        """Ids are stored, so that a second file of the same name never takes the first one's."""
        if all(model.ref in self._ids for model in models):
            return
        with self._lock:
            home = self._workspace.home
            path = home / "model-ids.json"
            stored = {}
            with suppress(OSError, ValueError, FitroomError):
                refs = msgspec.convert(from_stored(read_json(path), home), dict[str, str])
                stored = {ref: id for id, ref in refs.items()}
            ids = {ref: id for ref, id in stored.items() if not _is_gone(ref)} | self._ids
            taken = set(ids.values())
            for model in (model for model in models if model.ref not in ids):
                plain = _plain_id(model)
                numbered = (f"{plain}-{n}" if n > 1 else plain for n in count(1))
                ids[model.ref] = next(each for each in numbered if each not in taken)
                taken.add(ids[model.ref])
            self._ids = ids
            with suppress(OSError, ValueError):
                if ids != stored:
                    refs = {id: ref for ref, id in ids.items()}
                    write_atomically(path, msgspec.json.encode(to_stored(refs, home)))


def _plain_id(model: Model) -> str:
    parts = (
        re.sub(r"[^\w.]+", "-", text.casefold()).strip("-") for text in (model.name, model.quant)
    )
    return ":".join(filter(None, parts)) or "model"


def _is_deleted(model: Model) -> bool:
    return model.path is not None and not model.path.exists()


def _is_gone(ref: str) -> bool:
    """Return whether the file has gone. One that was moved then gets its id in its new place."""
    path = Path(ref)
    return path.is_absolute() and not path.exists()
