"""A chat's system prompt and sampling."""

from dataclasses import asdict
from typing import Any

from PySide6.QtWidgets import (
    QComboBox,
    QDoubleSpinBox,
    QFrame,
    QPlainTextEdit,
    QSpinBox,
    QVBoxLayout,
)

from fitroom.chat.conversation import Options
from fitroom.chat.presets import ENGINE_DEFAULTS, PRESETS, Advice, offered, sampling_for
from fitroom.domain.model import Sampling
from fitroom.ui.kit.theme import SMALL, WIDE
from fitroom.ui.kit.widgets import STRETCH, button, column, label, row, scrolling, tooltip
from fitroom.workflows.chatting.chats import ChatController

_WIDTH_PX = 272
_VALUES = {  # name, lowest, highest, step, meaning
    "temperature": ("Temperature", 0, 2, 0.05, "Higher is more varied; 0 takes the likeliest."),
    "top_p": ("Top p", 0.01, 1, 0.05, "Choose among the likeliest words that make up this share."),
    "top_k": ("Top k", 0, 1000, 1, "Choose among this many of the likeliest words; 0 is all."),
    "min_p": ("Min p", 0, 1, 0.01, "Drop words less likely than this share of the likeliest."),
    "presence_penalty": ("Presence penalty", -2, 2, 0.1, "Higher discourages repeating words."),
}


class ChatOptionsPanel(QFrame):
    def __init__(self, controller: ChatController) -> None:
        super().__init__()
        self.setProperty("role", "card")
        self._controller, self._showing = controller, False
        self._offered: list[str] = []
        self._prompt = QPlainTextEdit(tabChangesFocus=True)
        self._prompt.setAccessibleName("System prompt")
        self._prompt.setPlaceholderText("Standing instructions, such as “Answer briefly.”")
        self._prompt.setFixedHeight(112)
        self._prompt.textChanged.connect(self._prompt_typed)
        self._keep = button("Use for new chats too", self._keep_prompt, "link")
        self._preset = QComboBox()
        self._preset.setAccessibleName("Sampling preset")
        self._preset.activated.connect(self._preset_chosen)
        self._meaning = label(role="caption", wrap=True)
        form, self._values = column(spacing=SMALL), {}
        for key, (name, lowest, highest, step, meaning) in _VALUES.items():
            box = QDoubleSpinBox(minimum=lowest, maximum=highest, singleStep=step)
            box.setDecimals(0 if step == 1 else 2)
            box.valueChanged.connect(
                lambda: self._change(preset="custom", sampling=self._sampling())
            )
            self._values[key] = box
            _add_row(form, name, box, meaning)
        self._limit = QSpinBox(maximum=1_000_000, singleStep=256)
        self._limit.setSpecialValueText("No limit")
        self._limit.valueChanged.connect(lambda tokens: self._change(max_tokens=tokens or None))
        _add_row(form, "Longest answer", self._limit, "In tokens, thinking included.")
        prompt = column(label("System prompt", "strong"), self._prompt, row(self._keep, STRETCH))
        about = label("How each next word is chosen.", "caption", wrap=True)
        title = column(label("Sampling", "strong"), about, spacing=0)
        sampling = column(title, self._preset, self._meaning, form)
        content = column(prompt, sampling, STRETCH, spacing=WIDE, margin=WIDE)
        self.setLayout(column(scrolling(content)))
        self.setFixedWidth(_WIDTH_PX)

    def show_options(self, options: Options, advice: Advice, another_chat: bool) -> None:
        """What is being typed is newer than any snapshot, and stays, unless the chat changed."""
        self._showing = True
        typed = self._prompt.hasFocus() and not another_chat
        if not typed and options.system_prompt != self._prompt.toPlainText():
            self._prompt.setPlainText(options.system_prompt)
        if (keys := offered(advice)) != self._offered:  # or an open list would lose its place
            self._offered = keys
            self._preset.clear()
            for key in keys:
                self._preset.addItem(PRESETS[key][0], key)
        self._preset.setCurrentIndex(max(self._preset.findData(options.preset), 0))
        sampling = sampling_for(options, advice)
        unadvised = "No advice is known for this model, so the server's own values hold."
        self._meaning.setText(PRESETS[self._preset.currentData()][1] if sampling else unadvised)
        for key, value in asdict(sampling or ENGINE_DEFAULTS).items():
            if another_chat or not self._values[key].hasFocus():
                self._values[key].setValue(value)
        if another_chat or not self._limit.hasFocus():
            self._limit.setValue(min(max(options.max_tokens or 0, 0), self._limit.maximum()))
        self._showing = False

    def _change(self, **changes: Any) -> None:
        if not self._showing:
            self._controller.change_options(**changes)

    def _prompt_typed(self) -> None:
        self._keep.setText("Use for new chats too")
        self._change(system_prompt=self._prompt.toPlainText())

    def _keep_prompt(self) -> None:
        self._controller.use_for_new_chats(self._prompt.toPlainText())
        self._keep.setText("✓ New chats start with it")

    def _preset_chosen(self) -> None:
        preset = self._preset.currentData()
        self._change(preset=preset, sampling=self._sampling() if preset == "custom" else None)

    def _sampling(self) -> Sampling:
        values: dict[str, Any] = {key: box.value() for key, box in self._values.items()}
        return Sampling(**values | {"top_k": round(values["top_k"])})


def _add_row(form: QVBoxLayout, name: str, box: QDoubleSpinBox | QSpinBox, meaning: str) -> None:
    box.setAccessibleName(name)
    box.setAccessibleDescription(meaning)
    box.setFixedWidth(104)
    box.setToolTip(tooltip(meaning))
    form.addLayout(row(label(name, tip=meaning), STRETCH, box))
