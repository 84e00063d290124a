"""Keeps the keyboard in the message box while the mouse works the page."""

from PySide6.QtCore import QEvent, QObject
from PySide6.QtWidgets import QAbstractButton, QWidget

from fitroom.ui.kit.theme import application


class KeyboardKeeper(QObject):
    """A click gives a button the keyboard, and this takes it back before the button acts."""

    def __init__(self, page: QWidget, box: QWidget) -> None:
        super().__init__(page)
        self._page = page
        self._box = box
        application().focusChanged.connect(self._watch)

    def _watch(self, _: QWidget | None, new: QWidget | None) -> None:
        if isinstance(new, QAbstractButton) and new.window() is self._page.window():
            new.installEventFilter(self)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        clicks = (QEvent.Type.MouseButtonPress, QEvent.Type.MouseButtonDblClick)
        if event.type() in clicks and self._page.isVisible():
            self._box.setFocus()
        return False
