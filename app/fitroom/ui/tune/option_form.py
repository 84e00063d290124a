"""Every setting of a profile. An empty field is automatic, and shows what that comes to."""

from collections.abc import Callable, Iterable

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QGridLayout, QLineEdit, QWidget

from fitroom.core.option_types import OneOf, Switch, Words
from fitroom.core.options import OPTIONS, LaunchOptions, Option, chosen
from fitroom.launch.shell import join_flags
from fitroom.tuning.profiles.toml_file import parse_setting
from fitroom.ui.kit.theme import GAP, application
from fitroom.ui.kit.widgets import Disclosure, button, column, label, panel, row, tooltip
from fitroom.ui.tune.inputs import Picker

_COLUMNS = 3


def _menu_of(option: Option) -> tuple[str, ...]:
    if isinstance(option.type, Switch):
        return ("on", "off")
    return option.type.choices if isinstance(option.type, OneOf) else option.suggestions


def _grid(fields: Iterable["_Field"]) -> QGridLayout:
    grid = QGridLayout()
    grid.setContentsMargins(0, 0, 0, 0)
    grid.setSpacing(GAP)
    for place, field in enumerate(fields):
        grid.addWidget(field, *divmod(place, _COLUMNS))
        grid.setColumnStretch(place % _COLUMNS, 1)
    return grid


class _Field(QWidget):
    def __init__(self, option: Option, edited: Callable[[], object]) -> None:
        super().__init__()
        self.option = option
        offered = _menu_of(option)
        self.line = QLineEdit()
        entry: QWidget = self.line
        if offered:
            entry = menu = Picker(option.title)
            menu.setLineEdit(self.line)
            menu.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
            menu.setCompleter(None)  # type: ignore[arg-type]
            menu.fill((word, word) for word in offered)
            menu.setCurrentIndex(-1)
        for widget in (entry, self.line):
            widget.setAccessibleName(option.title)
            widget.setAccessibleDescription(option.help)
            widget.setToolTip(tooltip(option.help))
        self._reset = button("Reset", self.line.clear, "quiet")
        self._reset.setAccessibleName(f"Reset {option.title} to automatic")
        self._reset.setStyleSheet("padding: 0 2px; font-size: 12px")
        keeps_its_room = self._reset.sizePolicy()
        keeps_its_room.setRetainSizeWhenHidden(True)
        self._reset.setSizePolicy(keeps_its_room)
        self._reset.hide()
        self._title = label(option.title, "caption", tip=option.help)
        self._title.setMinimumWidth(40)
        head = row(self._title, self._reset, spacing=0)
        head.setStretch(0, 1)
        self.setLayout(column(head, entry, spacing=1))
        self.line.textChanged.connect(lambda text: self._reset.setVisible(bool(text)))
        self.line.textChanged.connect(lambda: edited())

    def show_value(self, value: object) -> None:
        text = "" if value == self.option.default else self.option.show(value)
        if self.option.key == "raw_flags" and isinstance(value, tuple):
            text = join_flags(value)
        self.line.setText(text)

    def show_automatic(self, text: str) -> None:
        blank = "none" if isinstance(self.option.type, Words) else "auto"
        self.line.setPlaceholderText(f"auto: {text}" if text else blank)
        # A value covers the placeholder, so the button that removes it tells the automatic one.
        self._reset.setText(f"↺ {text[-12:]}" if text else "Reset")
        self._reset.setToolTip(tooltip(f"Reset to automatic: {text or blank}"))


class OptionForm(QWidget):
    edited = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._is_filling = False
        self.fields = {key: _Field(s, self._edit) for key, s in OPTIONS.items()}
        narrow = [field for key, field in self.fields.items() if key != "raw_flags"]
        common = _grid(field for field in narrow if not field.option.advanced)
        rare = _grid(field for field in narrow if field.option.advanced)
        self._more = Disclosure("More settings", panel(rare))
        self._help = label("Choose a setting to read what it does.", "muted", wrap=True)
        self.setLayout(column(common, self.fields["raw_flags"], self._help, self._more))
        application().focusChanged.connect(self._explain)

    def show_options(self, options: LaunchOptions) -> None:
        self._is_filling = True
        for key, field in self.fields.items():
            field.show_value(getattr(options, key))
        self._is_filling = False
        if any(OPTIONS[key].advanced for key in chosen(options)):
            self._more.set_open(True)

    def show_automatic(self, text_for: Callable[[str], str]) -> None:
        for key, field in self.fields.items():
            field.show_automatic(text_for(key))

    def options(self) -> LaunchOptions:
        """Raises ValueError, which names the first field that cannot be read."""
        values = {}
        for key, field in self.fields.items():
            try:
                values[key] = parse_setting(key, field.line.text().strip())
            except ValueError as error:
                raise ValueError(f"{field.option.title}: {error}.") from error
        return LaunchOptions(**values)

    def _explain(self, _: QWidget | None, focused: QWidget | None) -> None:
        for field in self.fields.values():
            if focused and field.isAncestorOf(focused):
                self._help.setText(f"{field.option.title}: {field.option.help}")

    def _edit(self) -> None:
        if not self._is_filling:
            self.edited.emit()
