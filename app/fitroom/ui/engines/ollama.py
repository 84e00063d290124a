"""Ollama's models: pulling, running and unloading them."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QHBoxLayout

from fitroom.domain import units
from fitroom.domain.engine import Kind
from fitroom.domain.errors import FitroomError
from fitroom.domain.task import Task
from fitroom.domain.wishes import Wishes
from fitroom.ui.engines.tab import Tab, field
from fitroom.ui.kit.dialogs import pick_path
from fitroom.ui.kit.widgets import STRETCH, button, card, clear, column, label, row
from fitroom.ui.shell import Shell

if TYPE_CHECKING:
    from fitroom.workflows.other_engines.ollama import Overview, Row

_INTRODUCTION = (
    "Chat with Ollama's models here, with the context and GPU layers from Fitroom's plan. Ollama "
    "moves whole layers, and cannot keep only a model's experts in RAM as llama.cpp does."
)
_ENGINE = Kind.OLLAMA.value


class OllamaTab(Tab):
    def __init__(self, shell: Shell) -> None:
        super().__init__(shell, _INTRODUCTION)
        self._status = label("Looking for Ollama…", "strong", wrap=True)
        self._models = column()
        self._name = field("Ollama model", "A name from Ollama's library, such as qwen3.6:35b")
        self._name.returnPressed.connect(self._pull)
        self._card = card(
            self._models,
            row(self._name, button("Pull", self._pull), button("Run a GGUF file…", self._pick)),
            label(
                "Ollama keeps its own copy of a GGUF file. You are asked before one is made.",
                "caption",
            ),
        )
        self._card.hide()
        top = row(self._status, button("Refresh", self.refresh))
        top.setStretch(0, 1)
        self.add(top, self._card)

    def refresh(self) -> None:
        def look(task: Task) -> "Overview | FitroomError":
            from fitroom.workflows.other_engines.ollama import overview

            try:
                return overview(_ENGINE, task)
            except FitroomError as absent:
                return absent

        self.read(look, self._show)

    def _show(self, found: "Overview | FitroomError") -> None:
        clear(self._models)
        self._card.setVisible(not isinstance(found, FitroomError))
        if isinstance(found, FitroomError):
            self._status.setText(found.message)
            return
        where = f"running at {found.url}" if found.url else "installed, and is started when needed"
        self._status.setText(f"Ollama {found.version} is {where}.")
        for model in found.rows:
            self._models.addLayout(self._row(model))
        if not found.rows:
            self._models.addWidget(label("It has no models yet.", "muted"))

    def _row(self, model: "Row") -> QHBoxLayout:
        about = " · ".join(filter(None, (model.quant, units.file_size(model.bytes))))
        line = row(label(model.model, "strong"), label(about, "muted"), STRETCH)
        if model.loaded:
            line.addWidget(label(model.state, "good"))
            line.addWidget(button("Unload", partial(self._unload, model.model)))
        run = button("Run", partial(self._run, model.model))
        run.setAccessibleName(f"Run {model.model}")
        line.addWidget(run)
        return line

    def _run(self, model: str | Path) -> None:
        self.shell.run(str(model), Wishes(engine=_ENGINE))

    def _pick(self) -> None:
        pick_path(self, "A model for Ollama", "file", self._run, kinds="Models (*.gguf)")

    def _pull(self) -> None:
        from fitroom.workflows.other_engines.ollama import pull_named

        if name := self._name.text().strip():
            self.change(f"Pulling {name}", partial(pull_named, name, _ENGINE))
        else:
            self._name.setFocus()

    def _unload(self, name: str) -> None:
        from fitroom.workflows.other_engines.ollama import unload

        self.change(f"Unloading {name}", partial(unload, name, _ENGINE))
