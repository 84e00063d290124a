"""The sidebar: a button and a shortcut for each page."""

from collections.abc import Callable, Sequence
from functools import partial

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QKeySequence, QShortcut
from PySide6.QtWidgets import QFrame, QPushButton

from fitroom.ui.kit.icons import icon, picture
from fitroom.ui.kit.one_of import one_of
from fitroom.ui.kit.theme import GAP, SMALL, WIDE, px
from fitroom.ui.kit.widgets import STRETCH, button, column, label, row


class Sidebar(QFrame):
    """The last page, Settings, stands at the bottom with the glossary."""

    def __init__(self, pages: Sequence[str], show_page: Callable[[str], object]) -> None:
        super().__init__()
        self.setProperty("role", "sidebar")
        self.tabs: dict[str, QPushButton] = {}
        for number, name in enumerate(pages, 1):
            self.tabs[name] = self._entry(name, f"Ctrl+{number}", partial(show_page, name))
        one_of(self, self.tabs.values())
        self._glossary = glossary = self._entry("glossary", "F1", self._open_glossary)
        self._name = label("Fitroom", "heading")
        brand = row(picture("fitroom", 24), self._name, STRETCH)
        brand.setContentsMargins(GAP, WIDE + SMALL, 0, WIDE)
        *first, last = self.tabs.values()
        self.setLayout(column(brand, *first, STRETCH, glossary, last, spacing=SMALL, margin=GAP))

    def set_narrow(self, narrow: bool) -> None:
        """Only the icons stay."""
        self.setFixedWidth(58 if narrow else px(136))
        self._name.setVisible(not narrow)
        for entry in (*self.tabs.values(), self._glossary):
            entry.setText("" if narrow else f" {entry.accessibleName()}")

    def _entry(self, name: str, keys: str, action: Callable[[], object]) -> QPushButton:
        shortcut = QKeySequence(keys)
        tip = f"{name.title()} ({shortcut.toString(QKeySequence.SequenceFormat.NativeText)})"
        entry = button(f" {name.title()}", action, "page", tip)
        entry.setAccessibleName(name.title())
        entry.setIcon(icon(name))
        entry.setIconSize(QSize(18, 18))
        entry.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        QShortcut(shortcut, self, entry.click)
        return entry

    def _open_glossary(self) -> None:
        from fitroom.ui.glossary import Glossary

        Glossary(self).open()
