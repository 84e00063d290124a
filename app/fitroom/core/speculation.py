"""Speculative decoding: cheap guesses at the next tokens, which the model checks all at once."""

from dataclasses import dataclass
from typing import Literal

MTP = "draft-mtp"
NGRAM = "ngram-mod"
DFLASH = "draft-dflash"


@dataclass(frozen=True)
class SpeculationMethod:
    name: str  # what --spec-type takes
    title: str
    drafts_from: Literal["head", "file", "text"]  # the model's MTP head, a draft model, the context
    length_flag: str | None  # sets how many tokens it drafts
    usual_tokens: int  # the engine's own default

    @property
    def keeps_snapshots(self) -> bool:
        """Whether it keeps a snapshot of the recurrent state for each drafted token.

        The other methods roll back from a checkpoint.
        """
        return self.drafts_from != "text" and self.name != "draft-simple"


_DRAFT_LENGTH = "--spec-draft-n-max"
_METHODS = (
    SpeculationMethod(NGRAM, "N-gram drafting", "text", "--spec-ngram-mod-n-max", 64),
    SpeculationMethod("ngram-simple", "N-gram drafting", "text", "--spec-ngram-simple-size-m", 48),
    SpeculationMethod("ngram-map-k", "N-gram drafting", "text", "--spec-ngram-map-k-size-m", 48),
    SpeculationMethod(
        "ngram-map-k4v", "N-gram drafting", "text", "--spec-ngram-map-k4v-size-m", 48
    ),
    SpeculationMethod("ngram-cache", "N-gram drafting", "text", None, 8),
    SpeculationMethod(MTP, "MTP", "head", _DRAFT_LENGTH, 3),
    SpeculationMethod("draft-simple", "The draft model", "file", _DRAFT_LENGTH, 3),
    SpeculationMethod("draft-eagle3", "EAGLE-3", "file", _DRAFT_LENGTH, 3),
    SpeculationMethod(DFLASH, "DFlash", "file", _DRAFT_LENGTH, 3),
    SpeculationMethod("draft-dspark", "DSpark", "file", _DRAFT_LENGTH, 3),
)
METHODS = {method.name: method for method in _METHODS}
# The launch option that sets the length, by where a method's drafts come from.
LENGTH_OPTIONS = {"head": "mtp", "file": "draft_tokens", "text": "ngram_tokens"}


@dataclass(frozen=True)
class Speculation:
    """One method, as a plan uses it. A plan can chain several."""

    method: SpeculationMethod
    tokens: int
    threshold: float = 0.0
    file: str | None = None  # of a draft model; a model's separate MTP head is its own
