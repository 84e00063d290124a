"""What the user chose for each model on the Models page, kept for its next run in the window."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

from fitroom.core.options import Aim, GivenOptions
from fitroom.models.hub.address import is_repo
from fitroom.storage.workspace import Workspace

_MOST_MODELS = 200


@dataclass(frozen=True)
class _Chosen:
    model: str  # a repository, for all of its quants, or a file
    aim: Aim | None = None
    context: int | None = None
    vision: bool | None = None


@dataclass(frozen=True)
class RememberedChoices:
    SECTION: ClassVar[str] = "model_choices"
    models: list[_Chosen] = field(default_factory=list)  # the latest last

    def under(self, ref: str, given: GivenOptions) -> GivenOptions:
        """`given` wins, and a context that was chosen for another aim is left behind."""
        chosen = next((each for each in self.models if each.model == _key(ref)), _Chosen(""))
        context = chosen.context if given.get("aim", chosen.aim) == chosen.aim else None
        kept = {"aim": chosen.aim, "context": context, "vision": chosen.vision}
        return {**{key: value for key, value in kept.items() if value is not None}, **given}


def remember_choices(workspace: Workspace, ref: str, given: GivenOptions) -> None:
    """With nothing `given`, the model is left to its profile again."""
    chosen = _Chosen(_key(ref), given.get("aim"), given.get("context"), given.get("vision"))

    def changes(before: RememberedChoices) -> dict[str, object]:
        others = [each for each in before.models if each.model != chosen.model]
        return {"models": [*others[-_MOST_MODELS:], *[chosen] * (chosen != _Chosen(chosen.model))]}

    with suppress(OSError):  # a full disk does not stop a run
        workspace.settings.change(RememberedChoices, changes)


def _key(ref: str) -> str:
    repository = ref.partition(":")[0]
    return repository.casefold() if is_repo(repository.partition("@")[0]) else ref
