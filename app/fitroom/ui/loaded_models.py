"""Tells a list of models which of them the server has loaded."""

from collections.abc import Callable, Sequence

from PySide6.QtCore import QObject

from fitroom.core.model import Model
from fitroom.core.server import Phase
from fitroom.ui.kit.watch import watch
from fitroom.ui.runtime import Runtime

ModelsInUse = Sequence[tuple[Model, str]]  # each with a word for its state
_WORDS = {Phase.STARTING: "Loading", Phase.READY: "Running", Phase.SLEEPING: "Sleeping"}


def watch_loaded_models(
    runtime: Runtime, owner: QObject, show: Callable[[ModelsInUse], object]
) -> None:
    # The roster does not have the model of a server that another Fitroom runs.
    current = runtime.server.state
    roster = runtime.pool.roster.loaded

    def tell(_: object) -> None:
        launches = ((each.launch, each.phase) for each in roster.value)
        show(
            [
                (launch.model, _WORDS[phase])
                for launch, phase in (*launches, (current.value.launch, current.value.phase))
                if launch and phase in _WORDS
            ]
        )

    watch(current, owner, tell)
    watch(roster, owner, tell)
