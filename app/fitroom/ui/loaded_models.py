"""Tells a list of models which of them the server has loaded."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject

from fitroom.core.model import Model
from fitroom.core.server import Phase
from fitroom.ui.kit.watch import watch
from fitroom.ui.runtime import Runtime

if TYPE_CHECKING:
    from fitroom.service.protocol import Status

ModelsInUse = Sequence[tuple[Model, str]]  # each with a word for its state
_WORDS = {Phase.STARTING: "Loading", Phase.READY: "Running", Phase.SLEEPING: "Sleeping"}


def watch_loaded_models(
    runtime: Runtime, owner: QObject, show: Callable[[ModelsInUse], object]
) -> None:
    def tell(status: "Status") -> None:
        show([(x.launch.model, _WORDS[x.phase]) for x in status.models if x.phase in _WORDS])

    watch(runtime.client.status, owner, tell)
