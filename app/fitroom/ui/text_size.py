"""Ctrl with plus, minus, zero or the wheel changes the size of all text."""

from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtGui import QKeySequence, QShortcut, QWheelEvent
from PySide6.QtWidgets import QWidget

from fitroom.ui.kit.theme import TEXT_PERCENTS, application, apply_text_size, px

_NOTCH = 120  # a touchpad sends parts of one


class TextSize(QObject):
    def __init__(self, window: QWidget) -> None:
        super().__init__(window)
        self._turned = 0
        for keys, step in (("Ctrl++", 1), ("Ctrl+=", 1), ("Ctrl+-", -1), ("Ctrl+0", 0)):
            QShortcut(QKeySequence(keys), window, lambda step=step: _resize(step))

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """For the native window, which sees the wheel before a list or a text can take it."""
        if not isinstance(event, QWheelEvent):
            return False
        if not event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            return False
        self._turned += event.angleDelta().y()
        if abs(self._turned) >= _NOTCH:
            _resize(1 if self._turned > 0 else -1)
            self._turned = 0
        return True


def _resize(step: int) -> None:
    """0 goes back to the usual size."""
    now = px(100)
    beyond = (percent for percent in TEXT_PERCENTS[:: step or 1] if (percent - now) * step > 0)
    apply_text_size(application(), next(beyond, now) if step else 100)
