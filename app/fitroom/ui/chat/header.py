"""The top of a chat: its title, the model that answers it, and its preset."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QPushButton, QWidget

from fitroom.chat.conversation import Conversation, ModelChoice
from fitroom.chat.markdown.direction import isolated
from fitroom.core.server import Phase
from fitroom.ui.chat.model_picker import ModelPicker
from fitroom.ui.kit.icons import icon_button
from fitroom.ui.kit.theme import SMALL
from fitroom.ui.kit.widgets import ElidedLabel, button, column, row
from fitroom.ui.shell import Shell

_MODEL_PX = 330
_PRESET_PX = 150
_LEAST_NAME_PX = 60


class ChatHeader(QWidget):
    def __init__(
        self, shell: Shell, toggle_options: Callable[[], object], show_menu: Callable[[], object]
    ) -> None:
        super().__init__()
        self._shell = shell
        self._answers = shell.runtime.answers
        self._title = ElidedLabel("heading")
        self._note = ElidedLabel("caption")
        self.model = button("", self.pick_model, "fold", "Choose the model that answers (Ctrl+L)")
        self.model.setAccessibleName("Model")
        self._options = button("Options", toggle_options, tip="Presets, system prompt and sampling")
        self._options.setCheckable(True)
        self._preset = button("", self._options.click, "link", "This chat's preset")
        self._preset.setAccessibleName("Active preset")
        for named in (self.model, self._preset):
            named.setMinimumWidth(_LEAST_NAME_PX)  # a long name must not widen the window
        self.more = icon_button("more", "More", show_menu, "Rename, pin, export, import")
        below = row(self.model, self._note, spacing=SMALL)
        below.setStretch(1, 1)
        line = row(column(self._title, below, spacing=0), self._preset, self._options, self.more)
        line.setStretch(0, 1)
        self.setLayout(line)
        self._preset.hide()

    def show_chat(self, chat: Conversation) -> None:
        models = self._answers.models
        client = self._shell.runtime.client
        self._title.setText(isolated(chat.title) or "New chat")
        preset = self._answers.controller.settings.value.title_of(chat.options)
        _set_text(self._preset, preset, _PRESET_PX)
        self._preset.setVisible(bool(preset))
        state = client.state.value
        running = models.running
        wanted = models.wanted_by(chat)
        title = running.title if running else "Choose a model"
        note = ""
        if wanted and not models.is_running(wanted):
            title = wanted.title
            note = "loads when you send"
        elif profile := running and running.profile:
            note = f"profile {profile}"
        if client.pending.value or state.phase in (Phase.STARTING, Phase.PAUSED):
            share = state.progress and state.progress.fraction
            note = f"loading… {share:.0%}" if share else "loading…"
        _set_text(self.model, title, _MODEL_PX, " ▾")
        self._note.setText(note)

    def pick_model(self) -> None:
        ModelPicker(self.model, self._shell.runtime, self._switch).show()

    def _switch(self, choice: ModelChoice) -> None:
        self._answers.controller.change_options(model=choice)
        if not self._answers.models.is_running(choice):
            self._shell.launch(partial(self._answers.models.load, choice))


def _set_text(widget: QPushButton, text: str, width: int, after: str = "") -> None:
    fitted = widget.fontMetrics().elidedText(text, Qt.TextElideMode.ElideMiddle, width)
    widget.setText(fitted.replace("&", "&&") + after)
