"""The box that a message is typed in."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QMimeData, QSizeF, Qt, Signal
from PySide6.QtGui import QImage, QInputMethodEvent, QKeyEvent, QKeySequence
from PySide6.QtWidgets import QPlainTextEdit

from fitroom.chat.attachments import text_attachment
from fitroom.chat.chat_files import Source
from fitroom.chat.conversation import Attachment
from fitroom.core.task import Task
from fitroom.ui.chat.images import from_file, from_image

LONGEST_PASTE_CHARS = 20_000  # more becomes an attachment, whose cost is counted
_MAX_LINES = 10
_PAGES: dict[int, int] = {Qt.Key.Key_PageUp: -1, Qt.Key.Key_PageDown: 1}


def sources_in(data: QMimeData) -> list[Source]:
    """The files or the picture on a clipboard or in a drag."""
    paths = [Path(url.toLocalFile()) for url in data.urls() if url.isLocalFile()]
    if paths:
        return [partial(from_file, path) for path in paths]
    # A spreadsheet copies its cells as a picture too, and then the text is what was meant.
    text = data.text().strip()
    if data.hasImage() and (not text or text.startswith(("http://", "https://"))):
        image = QImage(data.imageData())
        return [lambda task: from_image("Pasted image", image)]
    return []


class MessageBox(QPlainTextEdit):
    """Enter submits and Shift+Enter adds a line. It grows with its text."""

    submitted = Signal()
    escaped = Signal()
    offered = Signal(list)  # sources of attachments, pasted or dropped
    paged = Signal(int)  # -1 or 1: Page Up or Down, where it has nothing of its own to scroll

    def __init__(self, name: str, takes_files: bool, min_lines: int = 1) -> None:
        super().__init__(tabChangesFocus=True)
        self.setProperty("role", "bare")
        self.setAccessibleName(name)
        self.ensurePolished()  # the theme gives its text size
        self._takes_files = takes_files
        self._min_lines = min_lines
        self._composing = False
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self._fit(QSizeF(0, 1))

    def _fit(self, size: QSizeF) -> None:
        lines = min(max(int(size.height()), self._min_lines), _MAX_LINES)  # its unit is lines
        margins = 2 * int(self.document().documentMargin()) + 2
        height = lines * (self.fontMetrics().lineSpacing() + 1) + margins
        if height != self.maximumHeight():
            self.setFixedHeight(height)

    def inputMethodEvent(self, event: QInputMethodEvent) -> None:
        self._composing = bool(event.preeditString())
        super().inputMethodEvent(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        is_enter = event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter)
        if is_enter and self._composing:
            event.accept()  # it chooses a candidate
        elif is_enter and event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.textCursor().insertBlock()
            self.ensureCursorVisible()
        elif is_enter:
            self.submitted.emit()
        elif event.matches(QKeySequence.StandardKey.Cancel) and not self._composing:
            self.escaped.emit()
        elif event.key() in _PAGES and not self.verticalScrollBar().maximum():
            self.paged.emit(_PAGES[event.key()])
        else:
            super().keyPressEvent(event)

    def canInsertFromMimeData(self, data: QMimeData) -> bool:
        has_files = self._takes_files and (data.hasImage() or data.hasUrls())
        return has_files or super().canInsertFromMimeData(data)

    def insertFromMimeData(self, data: QMimeData) -> None:
        text = data.text()
        if self._takes_files and (sources := sources_in(data)):
            self.offered.emit(sources)
        elif self._takes_files and len(text) > LONGEST_PASTE_CHARS:
            self.offered.emit([partial(_pasted, text)])
        else:
            super().insertFromMimeData(data)


def _pasted(text: str, _: Task) -> Attachment:
    return text_attachment("Pasted text", text)
