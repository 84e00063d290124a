"""Finds the projector or the MTP head that was made for a model, in time linear in their number."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import product

from fitroom.models.catalogue import family_of
from fitroom.models.hub.listing import head_rank, projector_rank
from fitroom.models.library.index import KnownFile
from fitroom.models.names import Role, read_name

_MIN_NAME_CHARACTERS = 4  # shorter names mean nothing: converters leave names such as "hf"
# The text models that a type of projector serves, by the start of their architecture's name.
_SERVES = {
    "qwen3vl_merger": ("qwen35", "qwen3vl"),
    "qwen2vl_merger": ("qwen2vl",),
    "qwen2.5vl_merger": ("qwen2vl",),
    "gemma3": ("gemma3",),
    "gemma4v": ("gemma4",),
    "llama4": ("llama4",),
}


class Companions:
    """An index of companion files, under each way in which a model can be related to one.

    Of the files under one key that would rank the same for any model, only the first is kept.
    """

    def __init__(self, files: Iterable[KnownFile], models: Sequence[KnownFile]) -> None:
        usable = [f for f in files if f.facts.role in ("projector", "mtp_head") and not f.damaged]
        self._names = _Names(usable)
        self._roles = {file.facts.role for file in usable}
        self._filed: dict[Hashable, dict[Hashable, KnownFile]] = defaultdict(dict)
        model_names = _Names(models)
        for file in sorted(usable, key=lambda file: file.path):
            facts = file.facts
            quant = read_name(file.path.name).quant
            kind = facts.architecture, quant, family_of(facts.name), bool(facts.likenesses)
            relations = [
                ("any", ""),
                *(("is called", name) for name in facts.likenesses),
                *(("has in its name", part) for part in model_names.parts_of(file)),
            ]
            for key in _keys(facts.role, file, relations):
                self._filed[key].setdefault(kind, file)

    def best(self, role: Role, model: KnownFile, quant: str | None) -> KnownFile | None:
        """Return the companion of the right dimensions that was likeliest made for this model."""
        if role not in self._roles:
            return None
        relations = [
            ("any", ""),
            *(("is called", part) for part in self._names.parts_of(model)),
            *(("has in its name", name) for name in model.facts.likenesses),
        ]
        filed = (self._filed.get(key, {}) for key in _keys(role, model, relations))
        ranked = []
        for file in {id(file): file for kinds in filed for file in kinds.values()}.values():
            score = match_score(model, file)
            if score:
                theirs = read_name(file.path.name).quant
                precision = projector_rank(theirs) if role == "projector" else 0
                ranked.append(((-score, precision, head_rank(quant, theirs), file.path), file))
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


class _Names:
    def __init__(self, files: Iterable[KnownFile]) -> None:
        self._all = {name for file in files for name in file.facts.likenesses}
        self._lengths = {len(name) for name in self._all if len(name) >= _MIN_NAME_CHARACTERS}

    def parts_of(self, file: KnownFile) -> set[str]:
        """Return the known names that occur inside this file's names."""
        return self._all.intersection(
            name[start : start + length]
            for name, length in product(file.facts.likenesses, self._lengths)
            for start in range(len(name) - length + 1)
        )


def _keys(role: Role, file: KnownFile, relations: list[tuple[str, str]]) -> Iterator[Hashable]:
    facts = file.facts
    kinds: list[Hashable] = [()]
    if role == "mtp_head":
        depths = (facts.blocks,) if facts.role == role else (facts.blocks, 0)
        kinds = [(facts.architecture, blocks) for blocks in depths]
    for dimensions, place, relation in product(kinds, (None, (file.folder, file.title)), relations):
        yield role, facts.width, dimensions, place, relation


def match_score(model: KnownFile, companion: KnownFile) -> int:
    """Score how well a companion matches a model, from 0 (unrelated) to 6.

    Generations of a model share their dimensions, so names and folders count too.
    """
    ours = model.facts
    theirs = companion.facts
    served = (ours.architecture,) if theirs.role == "mtp_head" else _SERVES.get(theirs.architecture)
    if served and not ours.architecture.startswith(served):
        return 0
    beside = model.folder == companion.folder and model.title == companion.title
    alike = [
        a == b
        for a, b in product(ours.likenesses, theirs.likenesses)
        if (a in b or b in a) and min(len(a), len(b)) >= _MIN_NAME_CHARACTERS
    ]
    if alike:
        score = 3
        if beside:
            score += 2
        if any(alike):  # a name is equal, and not just contained in the other
            score += 1
        return score
    if theirs.likenesses and ours.likenesses:
        # A fine-tune is often shipped with its base model's projector, and says nothing of it.
        return 1 if beside and not _of_two_families(ours.name, theirs.name) else 0
    if beside:
        return 2
    return 1 if served else 0


def _of_two_families(one: str, other: str) -> bool:
    families = [family_of(one), family_of(other)]
    return all(families) and families[0] != families[1]
