"""From files on this computer to models: shards go by their names, companions by their headers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.model import Model, ModelFile
from fitroom.models.catalogue import annotate, family_of
from fitroom.models.index import KnownFile
from fitroom.models.listing import head_rank, projector_rank
from fitroom.models.names import comparable_name, missing_shards, read_name

OLLAMA_ONLY = "This is Ollama's own variant of GGUF, which llama.cpp cannot load."
_TELLING_CHARACTERS = 4  # converters leave names such as "hf"
# The text models that a type of projector serves, by the start of their architecture's name.
_SERVES = {
    "qwen3vl_merger": ("qwen35", "qwen3vl"),
    "qwen2vl_merger": ("qwen2vl",),
    "qwen2.5vl_merger": ("qwen2vl",),
    "gemma3": ("gemma3",),
    "gemma4v": ("gemma4",),
    "llama4": ("llama4",),
}


@dataclass(frozen=True)
class LocalModel:
    model: Model
    shards: tuple[KnownFile, ...]
    companions: tuple[KnownFile, ...]
    problem: FitroomError | None  # why it cannot run

    @property
    def has_mtp(self) -> bool:
        return self.shards[0].facts.has_mtp or self.model.mtp_head is not None


def local_models(files: Iterable[KnownFile], others: Iterable[KnownFile] = ()) -> list[LocalModel]:
    """The models among `files`. Their companions may also be among `others`."""
    files = list(files)
    companions = [f for f in (*files, *others) if f.facts.role in ("projector", "mtp_head")]
    companions = [file for file in companions if not file.damaged]
    groups: dict[tuple[str, str, int], list[KnownFile]] = defaultdict(list)
    for file in sorted(files, key=lambda file: file.path.name):
        name = read_name(file.path.name)
        if file.facts.role == "model":
            whole = name.whole if name.shards > 1 else file.path.name
            groups[file.folder, whole, name.shards].append(file)
    return [_assemble(shards, companions) for shards in groups.values()]


def _assemble(shards: list[KnownFile], companions: Sequence[KnownFile]) -> LocalModel:
    first, facts = shards[0], shards[0].facts
    name = read_name(f"{first.path.parent.name}/{first.path.name}")
    near = [file for file in companions if file.facts.width == facts.width and not facts.error]
    projector = _best(first, name.quant, [f for f in near if f.facts.role == "projector"])
    heads = [
        file
        for file in near
        if file.facts.role == "mtp_head"
        and (file.facts.architecture, file.facts.blocks) == (facts.architecture, facts.blocks)
    ]
    head = None if facts.has_mtp else _best(first, name.quant, heads)
    anonymous = name.stem.startswith("sha256-") or not comparable_name(name.base)
    model = Model(
        ref=str(first.path),
        name=first.title or (facts.name if anonymous else "") or name.base,
        quant=name.quant or facts.quant or "GGUF",
        files=tuple(map(_model_file, shards)),
        projector=_model_file(projector) if projector else None,
        mtp_head=_model_file(head) if head else None,
        mtp_expected=facts.has_mtp or head is not None,
    )
    chosen = tuple(file for file in (projector, head) if file)
    return LocalModel(annotate(model), tuple(shards), chosen, _problem(shards))


def _model_file(file: KnownFile) -> ModelFile:
    return ModelFile(file.path.name, file.size_bytes, file.sha256, path=file.path)


def _best(model: KnownFile, quant: str | None, fitting: list[KnownFile]) -> KnownFile | None:
    """Of companions with the right dimensions, the likeliest to have been made for this model."""

    def rank(file: KnownFile) -> tuple[object, ...]:
        theirs = read_name(file.path.name).quant
        precision = projector_rank(theirs) if file.facts.role == "projector" else 0
        return -_kinship(model, file), precision, head_rank(quant, theirs), file.path

    return min((file for file in fitting if _kinship(model, file)), key=rank, default=None)


def _kinship(model: KnownFile, companion: KnownFile) -> int:
    """0 for a stranger. Generations of a model share their dimensions, so names count too."""
    ours, theirs = model.facts, companion.facts
    served = (ours.architecture,) if theirs.role == "mtp_head" else _SERVES.get(theirs.architecture)
    if served and not ours.architecture.startswith(served):
        return 0
    beside = model.folder == companion.folder and model.title == companion.title
    for a, b in product(ours.likenesses, theirs.likenesses):
        if (a in b or b in a) and min(len(a), len(b)) >= _TELLING_CHARACTERS:
            return 3 + 2 * beside + (a == b)
    if theirs.likenesses and ours.likenesses:
        # A fine-tune is often shipped with its base model's projector, and says nothing of it.
        return int(beside and not _of_two_families(ours.name, theirs.name))
    return 2 if beside else int(bool(served))


def _of_two_families(one: str, other: str) -> bool:
    families = [family_of(one), family_of(other)]
    return all(families) and families[0] != families[1]


def _problem(shards: list[KnownFile]) -> FitroomError | None:
    if lacking := missing_shards([file.path.name for file in shards]):
        message = f"This model is incomplete: {shards[0].path.parent} lacks {lacking}."
        return FitroomError("missing_shard", message)
    for file in shards:
        if file.facts.error:
            return FitroomError(*file.facts.error)
        if file.damaged:
            message = f"{file.path} is damaged: its sha256 is not the published one."
            return FitroomError("checksum_mismatch", message, Fix.DOWNLOAD_AGAIN)
    return None
