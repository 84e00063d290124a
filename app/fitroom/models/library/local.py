"""Groups local files into models: shards by their names, and companions by their headers."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fitroom.core.collector import collector_paused
from fitroom.core.errors import FitroomError, Fix
from fitroom.core.model import Model, ModelFile
from fitroom.models.catalogue import annotate
from fitroom.models.library.index import KnownFile
from fitroom.models.library.pairing import Companions
from fitroom.models.names import comparable_name, missing_shards, read_name
from fitroom.storage.file_names import typable_name

OLLAMA_ONLY = "This is Ollama's own variant of GGUF, which llama.cpp cannot load."


@dataclass(frozen=True)
class LocalModel:
    model: Model
    shards: tuple[KnownFile, ...]
    companions: tuple[KnownFile, ...]
    problem: FitroomError | None  # why it cannot run

    @property
    def has_mtp(self) -> bool:
        return self.shards[0].facts.has_mtp or self.model.mtp_head is not None


@collector_paused()
def local_models(files: Iterable[KnownFile], others: Iterable[KnownFile] = ()) -> list[LocalModel]:
    """Return the models among `files`. Their companions may also be among `others`."""
    files = list(files)
    groups: dict[tuple[str, str, int], list[KnownFile]] = defaultdict(list)
    for file in sorted(files, key=lambda file: file.path.name):
        name = read_name(file.path.name)
        if file.facts.role == "model":
            whole = name.whole if name.shards > 1 else file.path.name
            groups[file.folder, whole, name.shards].append(file)
    companions = Companions((*files, *others), [shards[0] for shards in groups.values()])
    return [_assemble(shards, companions) for shards in groups.values()]


def _assemble(shards: list[KnownFile], companions: Companions) -> LocalModel:
    first = shards[0]
    facts = shards[0].facts
    name = read_name(f"{first.path.parent.name}/{first.path.name}")
    projector = None if facts.error else companions.best("projector", first, name.quant)
    headless = not (facts.error or facts.has_mtp)
    head = companions.best("mtp_head", first, name.quant) if headless else None
    anonymous = name.stem.startswith("sha256-") or not comparable_name(name.base)
    title = first.title or (facts.name if anonymous else "") or name.base
    model = Model(
        ref=typable_name(first.path),
        name=title.encode(errors="replace").decode(),
        quant=name.quant or facts.quant or "GGUF",
        files=tuple(map(_model_file, shards)),
        projector=_model_file(projector) if projector else None,
        mtp_head=_model_file(head) if head else None,
        mtp_expected=facts.has_mtp or head is not None,
    )
    chosen = tuple(file for file in (projector, head) if file)
    return LocalModel(annotate(model), tuple(shards), chosen, _problem(shards))


def _model_file(file: KnownFile) -> ModelFile:
    return ModelFile(typable_name(file.path.name), file.size_bytes, file.sha256, path=file.path)


def _problem(shards: list[KnownFile]) -> FitroomError | None:
    lacking = missing_shards([file.path.name for file in shards])
    if lacking:
        message = f"This model is incomplete: {shards[0].path.parent} lacks {lacking}."
        return FitroomError("missing_shard", message)
    for file in shards:
        if file.facts.error:
            return FitroomError(*file.facts.error)
        if file.damaged:
            message = f"{file.path} is damaged: its sha256 is not the published one."
            return FitroomError("checksum_mismatch", message, Fix.DOWNLOAD_AGAIN)
    return None
