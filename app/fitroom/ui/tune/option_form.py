"""Every setting of a profile. An empty field is automatic, and shows what that comes to."""

from collections.abc import Callable

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QGridLayout, QLineEdit, QWidget

from fitroom.domain.option_table import SETTINGS, Setting
from fitroom.domain.options import LaunchOptions
from fitroom.profiles.shell import join_flags
from fitroom.profiles.toml_file import parse_setting
from fitroom.ui.kit.theme import GAP, application
from fitroom.ui.kit.widgets import button, column, label, row, tooltip
from fitroom.ui.tune.inputs import Picker

_COLUMNS = 3
_WIDE = ("raw_flags",)


class _Field(QWidget):
    def __init__(self, setting: Setting, edited: Callable[[], object]) -> None:
        super().__init__()
        self.setting = setting
        offered = ("on",) if setting.kind == "switch" else setting.choices or setting.suggestions
        self.line = QLineEdit()
        entry: QWidget = self.line
        if offered:
            entry = menu = Picker(setting.title)
            menu.setLineEdit(self.line)
            menu.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
            menu.setCompleter(None)  # type: ignore[arg-type]
            menu.fill((word, word) for word in offered)
            menu.setCurrentIndex(-1)
        for widget in (entry, self.line):
            widget.setAccessibleName(setting.title)
            widget.setAccessibleDescription(setting.help)
            widget.setToolTip(tooltip(setting.help))
        self._reset = button("Reset", self.line.clear, "quiet")
        self._reset.setAccessibleName(f"Reset {setting.title} to automatic")
        self._reset.setStyleSheet("padding: 0 2px; font-size: 12px")
        keeps_its_room = self._reset.sizePolicy()
        keeps_its_room.setRetainSizeWhenHidden(True)
        self._reset.setSizePolicy(keeps_its_room)
        self._reset.hide()
        self._title = label(setting.title, "caption", tip=setting.help)
        self._title.setMinimumWidth(40)
        head = row(self._title, self._reset, spacing=0)
        head.setStretch(0, 1)
        self.setLayout(column(head, entry, spacing=1))
        self.line.textChanged.connect(lambda text: self._reset.setVisible(bool(text)))
        self.line.textChanged.connect(lambda: edited())

    def show_value(self, value: object) -> None:
        text = "" if value == self.setting.default else self.setting.show(value)
        if self.setting.key == "raw_flags" and isinstance(value, tuple):
            text = join_flags(value)
        self.line.setText(text)

    def show_automatic(self, text: str) -> None:
        blank = "none" if self.setting.kind == "words" else "auto"
        self.line.setPlaceholderText(f"auto: {text}" if text else blank)
        # A value covers the placeholder, so the button that removes it tells the automatic one.
        self._reset.setText(f"↺ {text[-12:]}" if text else "Reset")
        self._reset.setToolTip(tooltip(f"Reset to automatic: {text or blank}"))


class OptionForm(QWidget):
    edited = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._is_filling = False
        self.fields = {key: _Field(s, self._edit) for key, s in SETTINGS.items()}
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setHorizontalSpacing(GAP)
        grid.setVerticalSpacing(GAP)
        narrow = [field for key, field in self.fields.items() if key not in _WIDE]
        for place, field in enumerate(narrow):
            grid.addWidget(field, *divmod(place, _COLUMNS))
            grid.setColumnStretch(place % _COLUMNS, 1)
        for key in _WIDE:
            grid.addWidget(self.fields[key], grid.rowCount(), 0, 1, _COLUMNS)
        self._help = label("Choose a setting to read what it does.", "muted", wrap=True)
        grid.addWidget(self._help, grid.rowCount(), 0, 1, _COLUMNS)
        application().focusChanged.connect(self._explain)

    def show_options(self, options: LaunchOptions) -> None:
        self._is_filling = True
        for key, field in self.fields.items():
            field.show_value(getattr(options, key))
        self._is_filling = False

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
                raise ValueError(f"{field.setting.title}: {error}.") from error
        return LaunchOptions(**values)

    def _explain(self, _: QWidget | None, focused: QWidget | None) -> None:
        for field in self.fields.values():
            if focused and field.isAncestorOf(focused):
                self._help.setText(f"{field.setting.title}: {field.setting.help}")

    def _edit(self) -> None:
        if not self._is_filling:
            self.edited.emit()
