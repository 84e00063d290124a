"""The pool's models, as the gateway sees them."""

from collections.abc import Callable
from dataclasses import replace

from fitroom.core.server import Launch, Phase
from fitroom.engines.interface import CURRENT_MODEL
from fitroom.launch.roster import Roster
from fitroom.service.model_names import ModelNames, NamedModel
from fitroom.service.proxy.interface import Grant, ListedModel, Turn


class ServedModels:
    def __init__(
        self, roster: Roster, names: ModelNames, control: Callable[[str, bytes], bytes]
    ) -> None:
        self._roster = roster
        self._names = names
        self._control = control

    def queue(self, model_id: str | None) -> Turn:
        return self._roster.queue(model_id)

    def awake(self, model_id: str | None) -> Grant | None:
        resident = self._roster.find(model_id)
        if resident and (endpoint := resident.keeper.private):
            return Grant(self._roster.id_of(resident) or "", endpoint)
        return None

    def launch_of(self, model_id: str | None) -> Launch | None:
        resident = self._roster.find(model_id)
        return resident.launch if resident else None

    def is_loading(self) -> bool:
        return self._roster.main.keeper.state.value.phase is Phase.STARTING

    def identify(self, name: str) -> ListedModel | None:
        named = self._names.find(name)
        return self._listed(named) if named else None

    def listing(self) -> list[ListedModel]:
        """The current model comes first, since some clients take the first."""
        listed = [self._listed(named) for named in self._names.listed()]
        resident = self._roster.find(None)
        current_id = self._roster.id_of(resident) if resident else self._names.current_id
        return [
            replace(each, id=CURRENT_MODEL) for each in listed if each.id == current_id
        ] + listed

    def control(self, command: str, body: bytes) -> bytes:
        return self._control(command, body)

    def _listed(self, named: NamedModel) -> ListedModel:
        model = named.model
        loaded = next((each for each in self._roster.loaded.value if each.id == named.id), None)
        return ListedModel(
            named.id,
            f"{model.name} {model.quant}".strip(),
            loaded.phase.value if loaded else "unloaded",
            named.embeds,
            model.size_bytes,
            loaded.launch.plan.context if loaded else None,
        )
