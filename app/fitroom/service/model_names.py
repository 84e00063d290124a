"""The ids by which requests name models, and what to load for each. It downloads nothing."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import msgspec

from fitroom.core.errors import FitroomError
from fitroom.core.model import Model
from fitroom.core.options import GivenOptions
from fitroom.core.server import Launch
from fitroom.core.task import Task
from fitroom.launch.prepare import Fetched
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
    fetched: Fetched | None = None  # as the user last ran it, which is how it comes back


class ModelNames:
    def __init__(self, workspace: Workspace) -> None:
        self.options: GivenOptions = {}  # for those that the user has not run
        self.current_id: str | None = None  # it answers to other names, even after making way
        self._workspace = workspace
        self._lock = threading.Lock()
        self._ids: dict[str, str] = {}  # by ref
        self._library: dict[str, NamedModel] = {}
        self._ran: dict[str, NamedModel] = {}
        self._unknown: dict[str, float] = {}
        self._usual_engine: str | None = None

    def id_of(self, model: Model) -> str:
        return self._ids.get(model.ref) or _plain_id(model)

    def get(self, model_id: str) -> NamedModel | None:
        return self._ran.get(model_id) or self._library.get(model_id)

    def remember(self, fetched: Fetched, launch: Launch) -> str:
        if launch.engine.traits.has_own_address:
            return self.id_of(launch.model)
        self._assign([launch.model])
        model_id = self.id_of(launch.model)
        embeds = launch.shape is not None and launch.shape.purpose == "embedding"
        self._ran = self._ran | {model_id: NamedModel(model_id, launch.model, embeds, fetched)}
        if launch.engine.traits.tunable:
            self._usual_engine = launch.engine.name
        return model_id

    def listed(self) -> list[NamedModel]:
        entries = [e for e in list_library(self._workspace, Task()).entries if e.status == "ready"]
        self._assign([entry.model for entry in entries])
        named = (NamedModel(self.id_of(e.model), e.model, e.embeds) for e in entries)
        self._library = {each.id: each for each in named}
        ran = {id: each for id, each in self._ran.items() if not _is_deleted(each.model)}
        return sorted((self._library | ran).values(), key=lambda each: each.id)

    def find(self, name: str) -> NamedModel | None:
        """By its id, its ref, or its name where that has one quant."""
        found = self._match(name)
        if found:
            return found
        if time.monotonic() < self._unknown.get(name, 0):
            return None
        self.listed()
        earlier = self._unknown if len(self._unknown) < _MAX_UNKNOWN else {}
        self._unknown = earlier | {name: time.monotonic() + _UNKNOWN_FOR_S}
        return self._match(name)

    def default(self) -> NamedModel:
        """What answers to other names while no model is loaded."""
        if self.current_id and (current := self.get(self.current_id)):
            return current
        chat_models = [each for each in self.listed() if not each.embeds]
        last = last_request(self._workspace)
        if last and (found := self._still_here(last)):
            return found
        if len(chat_models) == 1:
            return chat_models[0]
        some = ", ".join(each.id for each in chat_models[:5])
        cure = f"Name one, such as {some}." if some else "Get one with `fitroom pull`."
        raise FitroomError("model_not_found", f"No model is loaded. {cure}")

    def fetched(self, named: NamedModel) -> Fetched:
        if named.fetched:
            return named.fetched
        return self._as_it_is(Request(named.model.ref, self.options), named.model)

    def _as_it_is(self, request: Request, model: Model) -> Fetched:
        absent = [
            key for key in ("projector", "mtp_head") if (f := getattr(model, key)) and not f.path
        ]
        here = replace(model, **dict.fromkeys(absent))  # type: ignore[arg-type]
        return Fetched(request, here, self._usual_engine, takes_memory=True)

    def _still_here(self, last: Request) -> NamedModel | None:
        found = self._match(last.ref)
        with suppress(FitroomError, OSError):
            if found is None and Path(last.ref).is_file():
                self._assign([model := local_model(self._workspace, Path(last.ref), Task())])
                found = NamedModel(self.id_of(model), model, embeds=False)
        if found is None:
            return None
        request = replace(last, options={**last.options, **self.options})
        found = replace(found, fetched=self._as_it_is(request, found.model))
        self._ran = self._ran | {found.id: found}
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
    """A file that has been moved leaves its id to itself in its new place."""
    path = Path(ref)
    return path.is_absolute() and not path.exists()
