"""The Settings page. Each field is saved when the user leaves it."""

from functools import partial
from typing import NamedTuple

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QComboBox, QGridLayout, QLayout, QLineEdit, QWidget

from fitroom import __version__
from fitroom.domain.errors import FitroomError
from fitroom.domain.task import Task
from fitroom.ui.kit.dialogs import pick_path
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.theme import MARGIN, SMALL, WIDE, application, apply_theme
from fitroom.ui.kit.widgets import (
    STRETCH,
    button,
    card,
    column,
    copy_text,
    label,
    row,
    scrolling,
    set_role,
)
from fitroom.ui.preferences import WindowSettings
from fitroom.ui.shell import Shell

THEMES = {"system": "Follow the system", "light": "Light", "dark": "Dark"}
_TITLE_WIDTH = 150


class _About(NamedTuple):
    title: str
    hint: str
    default: str = ""
    secret: bool = False
    short: bool = False


_SECTIONS = {
    "Models": {
        "folder": _About("Models folder", "New downloads go here. The Library can move old ones."),
        "token": _About("Hugging Face token", "Only for gated repositories.", "None", secret=True),
        "mirror": _About("Mirror", "HF_ENDPOINT wins if it is set.", "https://huggingface.co"),
        "speed_cap": _About("Speed cap", "For downloads, in MB/s.", "None", short=True),
    },
    "Server": {
        "port": _About("Port", "Used from the next start of a model.", short=True),
        "key": _About("API key", "Used from the next start. Clear it for a new one.", secret=True),
        "reserve": _About(
            "GPU reserve",
            "MiB that plans leave free on each card: 512, or 1,024 on Windows.",
            "Automatic",
            short=True,
        ),
    },
}


class _Field(QWidget):
    def __init__(self, shell: Shell, name: str, about: _About) -> None:
        super().__init__()
        self._workspace, self._name, self._about = shell.runtime.workspace, name, about
        self._saved = ""
        self._job = Job(self, self._refuse)
        self.edit = QLineEdit(placeholderText=about.default, maxLength=4096)
        self.edit.setEnabled(False)
        self.edit.setAccessibleName(about.title)
        self.edit.editingFinished.connect(self._save)
        self.hint = label(about.hint, "caption", wrap=True)
        line = row(self.edit)
        if about.short:
            self.edit.setFixedWidth(120)
            line.addStretch()
        if about.secret:
            self.edit.setEchoMode(QLineEdit.EchoMode.Password)
        if name == "key":
            line.addWidget(button("Copy", lambda: copy_text(self.edit.text())))
        if name == "folder":
            choose = partial(pick_path, self, about.title, "folder", self._use)
            line.addWidget(button("Change…", choose))
        self.setLayout(_titled(about.title, line, self.hint))

    def show_value(self, text: str) -> None:
        self._saved = text
        self.edit.setText(text)
        self.edit.setEnabled(True)

    def _use(self, value: object) -> None:
        self.edit.setText(str(value))
        self._save()

    def _save(self) -> None:
        text = self.edit.text()

        def work(_: Task) -> str:
            from fitroom.workflows.preferences import read_preferences, save_preference

            save_preference(self._workspace, self._name, text)
            return read_preferences(self._workspace)[self._name]

        if text != self._saved:
            self._job.start(work, self._confirm)

    def _confirm(self, text: str) -> None:
        self.show_value(text)
        set_role(self.hint, "caption")
        self.hint.setText(f"Saved. {self._about.hint}")

    def _refuse(self, error: FitroomError) -> None:
        set_role(self.hint, "danger")
        self.hint.setText(f"⚠ Not saved. {error.message}")


def _titled(title: str, line: QLayout, hint: QWidget | None = None) -> QGridLayout:
    grid = QGridLayout()
    grid.setContentsMargins(0, 0, 0, 0)
    grid.setVerticalSpacing(SMALL // 2)
    grid.setColumnMinimumWidth(0, _TITLE_WIDTH)
    grid.setColumnStretch(1, 1)
    grid.addWidget(label(title), 0, 0)
    grid.addLayout(line, 0, 1)
    if hint:
        grid.addWidget(hint, 1, 1)
    return grid


class SettingsPage(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._shell, self._workspace = shell, shell.runtime.workspace
        self._reader, self._saver = Job(self, shell.show_error), Job(self, shell.show_error)
        self.fields: dict[str, _Field] = {}
        cards = []
        for heading, abouts in _SECTIONS.items():
            fields = {name: _Field(shell, name, about) for name, about in abouts.items()}
            cards.append(card(label(heading, "heading"), *fields.values()))
            self.fields |= fields
        self.theme = QComboBox()
        self.theme.setAccessibleName("Theme")
        self.theme.addItems(list(THEMES.values()))
        self.theme.activated.connect(self._choose_theme)
        cards.append(card(_titled("Theme", row(self.theme, STRETCH))))
        for each in cards:
            each.setMaximumWidth(820)
        about = f"Fitroom {__version__} sends no telemetry. Its data is in {self._workspace.home}."
        footer = label(about, "caption", wrap=True)
        content = column(label("Settings", "title"), *cards, footer, STRETCH, spacing=WIDE)
        content.setContentsMargins(MARGIN, MARGIN, MARGIN, 0)
        self.setLayout(column(scrolling(content)))

    def showEvent(self, event: QShowEvent) -> None:
        def work(_: Task) -> dict[str, str]:
            from fitroom.workflows.preferences import read_preferences

            theme = self._workspace.settings.read(WindowSettings).theme
            return read_preferences(self._workspace) | {"theme": theme}

        self._reader.start(work, self._show)

    def _show(self, values: dict[str, str]) -> None:
        self.theme.setCurrentText(THEMES.get(values["theme"], THEMES["system"]))
        for name, field in self.fields.items():
            field.show_value(values[name])

    def _choose_theme(self, index: int) -> None:
        name = list(THEMES)[index]
        apply_theme(application(), name)
        self._saver.start(lambda _: self._workspace.settings.update(WindowSettings, theme=name))
