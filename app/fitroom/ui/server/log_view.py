"""The engine's exact command and its log, which can be searched."""

from collections import deque

from PySide6.QtCore import QTimer
from PySide6.QtGui import QHideEvent, QKeySequence, QShortcut, QShowEvent
from PySide6.QtWidgets import QLineEdit, QPlainTextEdit, QWidget

from fitroom.engines.log import MAX_LINES, EngineLog
from fitroom.ui.kit.theme import WIDE
from fitroom.ui.kit.widgets import STRETCH, button, code_view, column, copy_text, label, row

_REFRESH_MS, _BEHIND_MS = 300, 20
_CHARACTERS_AT_ONCE = 8_000  # laying out more in one go would be felt


class LogView(QWidget):
    def __init__(self, log: EngineLog) -> None:
        super().__init__()
        self._log, self._seen = log, 0
        self._waiting: deque[str] = deque(maxlen=MAX_LINES)
        self.command = code_view("Command")
        self.command.setFixedWidth(300)
        self.command.setPlaceholderText("The command appears here once a model runs.")
        self.search = QLineEdit(placeholderText="Search the log", clearButtonEnabled=True)
        self.search.setAccessibleName("Search the log")
        self.search.setMinimumWidth(280)
        self.search.textChanged.connect(self._start_over)
        QShortcut(QKeySequence.StandardKey.Find, self).activated.connect(self.search.setFocus)
        self.lines = code_view("Engine log")
        self.lines.setMaximumBlockCount(MAX_LINES)
        self.lines.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self._timer = QTimer(self, interval=_REFRESH_MS)
        self._timer.timeout.connect(self._catch_up)
        copy_command = button("Copy command", lambda: copy_text(self.command.toPlainText()))
        copy_log = button("Copy log", lambda: copy_text(log.text))
        command = column(row(label("Command", "strong"), STRETCH, copy_command), self.command)
        lines = column(row(label("Log", "strong"), STRETCH, self.search, copy_log), self.lines)
        layout = row(lines, command, spacing=WIDE)
        layout.setStretch(0, 1)
        self.setLayout(layout)

    def showEvent(self, event: QShowEvent) -> None:
        self._start_over()
        self._timer.start()

    def hideEvent(self, event: QHideEvent) -> None:
        self._timer.stop()

    def _start_over(self) -> None:
        self._seen = 0
        self._waiting.clear()
        self.lines.clear()
        self.lines.setPlaceholderText("No line has that." if self.search.text() else "Empty.")
        self._catch_up()

    def _catch_up(self) -> None:
        lines, self._seen = self._log.since(self._seen)
        words = self.search.text().casefold()
        self._waiting.extend(line for line in lines if words in line.casefold())
        shown, characters = [], 0
        while self._waiting and characters < _CHARACTERS_AT_ONCE:
            shown.append(self._waiting.popleft())
            characters += len(shown[-1])
        if shown:
            self.lines.appendPlainText("\n".join(shown))
        self._timer.setInterval(_BEHIND_MS if self._waiting else _REFRESH_MS)
