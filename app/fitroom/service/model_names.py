"""The ids of models, and which model a request names. It downloads nothing, and it may block.

An id never changes hands: it stays reserved for its file even while that file is away. A file has
one id, whether it is named by its path or by a hub's ref.
"""

import re
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec

from fitroom.core.errors import FitroomError
from fitroom.core.model import Model
from fitroom.core.task import Task
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.engines.llama_cpp.companions import is_reranker
from fitroom.launch.request import Request, last_request
from fitroom.launch.server_settings import Overrides
from fitroom.models.gguf.header import read_header
from fitroom.models.gguf.shape import shape_of
from fitroom.models.library.collection import list_library
from fitroom.models.library.find_local import local_model
from fitroom.service import spellings
from fitroom.service.embedding_names import EmbeddingNames, fingerprint
from fitroom.storage.files import read_json, write_atomically
from fitroom.storage.home_paths import from_stored, to_stored
from fitroom.storage.workspace import Workspace

# A name that finds a model, or needs none, is matched against a list of at most this age.
_FRESH_FOR_S = 30
_ALIAS_CURE = "add it to aliases, under server in settings.json"


@dataclass(frozen=True)
class NamedModel:
    id: str
    model: Model
    embeds: bool

    @property
    def title(self) -> str:
        """Return the name to show, which is also a spelling of this id and of no other."""
        title = f"{self.model.name} {self.model.quant}".strip()
        number = self.id.removeprefix(_plain_id(self.model)).lstrip("-")
        return f"{title} ({number})" if number.isdigit() else title


@dataclass(frozen=True)
class Asked:
    """The name in a request, and what else decides its meaning."""

    name: str
    overrides: Overrides
    loaded: Collection[str]  # The ids of the models that are loaded or asleep.
    running: Collection[str]  # Those whose engine runs, and so can do without its file.
    chosen: str | None


class _Holder(msgspec.Struct):
    """The file that holds an id. Its stamp tells a moved file from another of the same name."""

    ref: str
    stamp: str = ""
    path: str = ""

    @property
    def place(self) -> str:
        """Earlier releases stored only the ref, which is a local file's path."""
        return self.path or self.ref


class ModelNames:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lock = threading.Lock()
        self._holders: dict[str, _Holder] = {}  # By id.
        self._ids: dict[str, str] = {}  # By ref, and by path.
        self._library: dict[str, NamedModel] = {}
        self._ran: dict[str, NamedModel] = {}  # These need not be in the library.
        self._listed_at: float | None = None
        self._embedding_names = EmbeddingNames(workspace.home / "embedding-names.json")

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
        for model_id, each in list(self._ran.items()):
            if model_id in self._library and _is_deleted(each.model):
                self.remember(self._library[model_id])  # Its file has been moved.
        self._listed_at = time.monotonic()
        here = (each for each in self._known() if not _is_deleted(each.model))
        return sorted(here, key=lambda each: each.id)

    def find(self, name: str) -> NamedModel | None:
        """Find what a command names: an id, a ref, or a name that has one quant."""
        found = self._match(name)
        if found is None or _is_deleted(found.model):
            self.listed()
            found = self._match(name)
        return found

    def for_request(self, asked: Asked) -> NamedModel | None:
        """Return the model that a request names, or None for the chosen one. Raise for no model."""
        if spellings.means_chosen(asked.name):
            return None
        return self._named(self._alias_of(asked), asked)

    def for_vectors(self, asked: Asked) -> NamedModel:
        """Return the model for an embedding request, which is the same one every time."""
        alias = self._alias_of(asked)
        key = _without_affixes(asked.name)
        if alias:  # To set an alias is the user's way to give a name to another model.
            key = f"{key} = {alias}"
        tie = self._embedding_names.get(key)
        if tie is None:
            self.listed()
            named = self._named(alias, asked) or self._only_embedder(alias or asked.name, asked)
            if not (_makes_vectors(named) or spellings.is_spelling_of_id(asked.name, named.id)):
                raise _makes_no_vectors(named)
            tie = self._embedding_names.tie(key, named.id, named.model)
        tied = self._fitting(tie.id, asked)
        if not tied:
            self.listed()
            tied = self._fitting(tie.id, asked)
        if tied and (_is_deleted(tied[0].model) or fingerprint(tied[0].model) == tie.fingerprint):
            return tied[0]
        fate = "has been replaced by another file" if tied else self._fate_of(tie.id)
        message = (
            f"Vectors for “{_shown(asked.name)}” came from {tie.id}, which {fate}. Another "
            "model's would not match them. Bring it back; or build your index again and, to give "
            f"the name to another model, {_ALIAS_CURE}."
        )
        raise FitroomError("model_not_found", message)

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

    def _known(self) -> list[NamedModel]:
        return list((self._library | self._ran).values())

    def _alias_of(self, asked: Asked) -> str:
        """The settings are read each time, so that a new alias works at once.

        If they cannot be read, the request fails, since they may give its name to another model.
        """
        aliases = asked.overrides.over_saved(self._workspace).aliases
        for spelt in (_folded, _without_affixes):
            targets = {spelt(name): target for name, target in aliases.items()}
            if targets.get(spelt(asked.name)):
                return targets[spelt(asked.name)]
        return ""

    def _named(self, alias: str, asked: Asked) -> NamedModel | None:
        is_stale = self._listed_at is None or time.monotonic() > self._listed_at + _FRESH_FOR_S
        if is_stale:
            self.listed()
        own = self.get(_folded(asked.name))
        name = asked.name if not alias or (own and not _is_deleted(own.model)) else alias
        if spellings.means_chosen(name):
            return None
        fitting = self._fitting(name, asked)
        if not fitting and spellings.is_hosted(name) and not self._was_here(name):
            return None
        if not (fitting or is_stale):
            self.listed()  # Its file may have arrived a moment ago.
            fitting = self._fitting(name, asked)
        if not fitting and self.has_last_run():  # That file need not be in the library.
            fitting = self._fitting(name, asked)
        if not fitting:
            raise self._not_found(name, asked)
        loaded = [each for each in fitting if each.id in asked.loaded]
        chosen = [each for each in loaded if each.id == asked.chosen]
        for same in (fitting, loaded, chosen):
            if len(same) == 1:
                return same[0]
        message = f"“{_shown(name)}” could be {_either(fitting)}. Name one of them."
        raise FitroomError("ambiguous_model", message)

    def _fitting(self, name: str, asked: Asked) -> list[NamedModel]:
        """Return the models that the name fits best."""
        known = self._known()
        word = _folded(name)
        ids = [each for each in self._holders if each in (word, self._ids.get(name))]
        ids = ids or [each for each in self._holders if spellings.is_spelling_of_id(name, each)]
        if ids:
            fitting = [each for each in known if each.id in ids]
        else:
            fitting = [each for each in known if spellings.is_location_of(name, each.model)]
            fitting = fitting or [x for x in known if spellings.is_spelling_of(name, x.model)]
        return [each for each in fitting if each.id in asked.running or not _is_deleted(each.model)]

    def _was_here(self, name: str) -> bool:
        """A local model's name can look like a hosted one, and is not one when its file goes."""
        return bool(self._holders_of(name))

    def _holders_of(self, name: str) -> list[_Holder]:
        return [
            holder
            for model_id, holder in self._holders.items()
            if spellings.is_spelling_of_id(name, model_id)
            or spellings.is_spelling_of_id(name, model_id.partition(":")[0])
        ]

    def _fate_of(self, name: str) -> str:
        """Return the words that say why no model answers to this name."""
        holders = self._holders_of(name)
        if any(_is_in_place(holder) for holder in holders):
            return "is not a ready model of the library (see `fitroom models` and its `add`)"
        return "is no longer on this computer" if holders else "is not on this computer"

    def _not_found(self, name: str, asked: Asked) -> FitroomError:
        message = f"The model “{_shown(name)}” {self._fate_of(name)}."
        if name != asked.name:
            message += f" The alias “{_shown(asked.name)}” points to it."
        ids = [each.id for each in self._known() if not _is_deleted(each.model)]
        if ids:
            message += f" The nearest names are: {', '.join(spellings.nearest(name, ids))}."
        message += f" To use a name of your own, {_ALIAS_CURE}."
        return FitroomError("model_not_found", message)

    def _only_embedder(self, name: str, asked: Asked) -> NamedModel:
        embedders = [each for each in self._known() if _makes_vectors(each)]
        chosen = [each for each in embedders if each.id == asked.chosen]
        if chosen and spellings.bare(name) == CURRENT_MODEL:
            return chosen[0]
        if len(embedders) == 1:
            return embedders[0]
        if not embedders:
            message = (
                "This needs an embedding model, and there is none. Get one with `fitroom pull`."
            )
            raise FitroomError("model_not_found", message)
        message = (
            f"Name an embedding model: {_either(embedders)}. To keep the name "
            f"“{_shown(asked.name)}”, {_ALIAS_CURE}."
        )
        raise FitroomError("ambiguous_model", message)

    def _match(self, name: str) -> NamedModel | None:
        known = self._library | self._ran
        word = _folded(name)
        for model_id in (word, self._ids.get(name)):
            if model_id in known:
                return known[model_id]
        for same in (
            [each for each in known.values() if word == each.model.ref.casefold()],
            [each for each in known.values() if word == each.id.partition(":")[0]],
        ):
            if len(same) == 1:
                return same[0]
        return None

    def _assign(self, models: list[Model]) -> None:
        """Ids are stored, so that a second file of the same name never takes the first one's."""
        if self._holders and all(map(self._has_id, models)):
            return
        with self._lock:
            home = self._workspace.home
            path = home / "model-ids.json"
            stored: dict[str, _Holder] = {}
            with suppress(ValueError):
                found = from_stored(read_json(path), home) if path.exists() else {}
                for model_id, held in msgspec.convert(found, dict[str, _Holder | str]).items():
                    stored[model_id] = _Holder(held) if isinstance(held, str) else held
            holders = self._holders | stored
            for model in models:
                model_id = _id_among(holders, model)
                holders[model_id] = _holder_for(model, holders.get(model_id))
            by_path = {holder.place: model_id for model_id, holder in holders.items()}
            self._ids = by_path | {holder.ref: model_id for model_id, holder in holders.items()}
            self._holders = holders
            with suppress(OSError, ValueError):
                if holders != stored:
                    portable = to_stored(msgspec.to_builtins(holders), home)
                    write_atomically(path, msgspec.json.encode(portable))

    def _has_id(self, model: Model) -> bool:
        holder = self._holders.get(self._ids.get(model.ref, ""))
        return holder is not None and holder == _holder_for(model, holder)


def _holder_for(model: Model, earlier: _Holder | None) -> _Holder:
    """A hub's ref goes on holding the id while its file is named by its path."""
    path = str(model.path or "")
    keeps_ref = earlier is not None and model.ref == path and earlier.ref != earlier.place
    return _Holder(earlier.ref if earlier and keeps_ref else model.ref, _stamp(model), path)


def _id_among(holders: Mapping[str, _Holder], model: Model) -> str:
    """Return the model's own id, or its file's under another name or place, or a new one."""
    for model_id, holder in holders.items():
        if holder.ref == model.ref:
            return model_id
    plain = _plain_id(model)
    stamp = _stamp(model)
    alike = {key: holder for key, holder in holders.items() if stamp and holder.stamp == stamp}
    for model_id, holder in alike.items():
        if holder.place == str(model.path):
            return model_id
    for model_id, holder in alike.items():
        if model_id.startswith(plain) and _is_gone(holder.place):
            return model_id
    numbered = (f"{plain}-{number}" if number > 1 else plain for number in count(1))
    return next(each for each in numbered if each not in holders)


def _stamp(model: Model) -> str:
    with suppress(OSError):
        if model.path:
            status = model.path.stat()
            return f"{status.st_size} {status.st_mtime_ns // 1000}"
    return ""


def _plain_id(model: Model) -> str:
    parts = (
        re.sub(r"[^\w.]+", "-", text.casefold()).strip("-") for text in (model.name, model.quant)
    )
    return ":".join(filter(None, parts)) or "model"


def _is_deleted(model: Model) -> bool:
    return model.path is not None and not model.path.exists()


def _is_gone(ref: str) -> bool:
    path = Path(ref)
    return path.is_absolute() and not path.exists()


def _is_in_place(holder: _Holder) -> bool:
    return Path(holder.place).is_absolute() and not _is_gone(holder.place)


def _folded(name: str) -> str:
    return name.strip().casefold()


def _without_affixes(name: str) -> str:
    return spellings.bare(name) or CURRENT_MODEL


def _shown(name: str) -> str:
    return "".join(filter(str.isprintable, name[:200])) or CURRENT_MODEL


def _either(models: list[NamedModel]) -> str:
    return " or ".join(sorted(each.id for each in models))


def _makes_vectors(named: NamedModel) -> bool:
    """The library counts a reranker as an embedding model, but its numbers are scores."""
    path = named.model.path
    if not (named.embeds and path and path.is_file()):
        return False
    return not is_reranker(
        shape_of([read_header(file.path) for file in named.model.files if file.path])
    )


def _makes_no_vectors(named: NamedModel) -> FitroomError:
    message = f"{named.id} makes no embeddings. Name an embedding model from /v1/models."
    return FitroomError("bad_request", message)
