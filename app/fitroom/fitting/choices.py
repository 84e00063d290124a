"""What the user chose for each model on the Models page, kept for its next run in the window."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar

from fitroom.core.options import Aim, GivenOptions
from fitroom.models.hub.address import is_repo
from fitroom.storage.workspace import Workspace

_MAX_MODELS = 200


@dataclass(frozen=True)
class _Chosen:
    model: str  # a repository, for all of its quants, or a file
    aim: Aim | None = None
    context: int | None = None
    vision: bool | None = None


@dataclass(frozen=True)
class RememberedChoices:
    SECTION: ClassVar[str] = "model_choices"
    models: list[_Chosen] = field(default_factory=list)  # oldest first

    def under(self, ref: str, given: GivenOptions) -> GivenOptions:
        """Return the remembered choices for a model, overridden by `given`.

        A context that was chosen for another aim is dropped.
        """
        chosen = next((each for each in self.models if each.model == _key(ref)), _Chosen(""))
        context = chosen.context if given.get("aim", chosen.aim) == chosen.aim else None
        kept = {"aim": chosen.aim, "context": context, "vision": chosen.vision}
        return {**{key: value for key, value in kept.items() if value is not None}, **given}


def remember_choices(workspace: Workspace, ref: str, given: GivenOptions) -> None:
    """Save the choices for a model. If `given` has none, its profile applies again."""
    chosen = _Chosen(_key(ref), given.get("aim"), given.get("context"), given.get("vision"))

    def changes(before: RememberedChoices) -> dict[str, object]:
        others = [each for each in before.models if each.model != chosen.model]
        models = others[-_MAX_MODELS:]
        if chosen != _Chosen(chosen.model):
            models.append(chosen)
        return {"models": models}

    with suppress(OSError):  # a full disk does not stop a run
        workspace.settings.change(RememberedChoices, changes)


def _key(ref: str) -> str:
    repository = ref.partition(":")[0]
    return repository.casefold() if is_repo(repository.partition("@")[0]) else ref
