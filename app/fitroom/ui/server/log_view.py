"""The engine's exact command and its log, which can be searched."""

from collections import deque
from collections.abc import Sequence

from PySide6.QtCore import QTimer
from PySide6.QtGui import QHideEvent, QKeySequence, QShortcut, QShowEvent, QTextCursor, QTextOption
from PySide6.QtWidgets import QGridLayout, QLineEdit, QWidget

from fitroom.launch.shell import OWN_SHELL, write_command
from fitroom.process.log import MAX_LINES, EngineLog
from fitroom.ui.kit.icons import copy_button
from fitroom.ui.kit.theme import GAP, WIDE
from fitroom.ui.kit.widgets import STRETCH, code_view, label, row

_EMPTY = "What the engine writes appears here."
_REFRESH_MS = 300
_BEHIND_MS = 20
_ADDED_AT_ONCE = 250  # lines
_DROPPED_AT_ONCE = 10  # dropping a line from a full view costs many times what adding one does


class LogView(QWidget):
    def __init__(self, log: EngineLog) -> None:
        super().__init__()
        self._log = log
        self._seen = 0
        self._waiting: deque[str] = deque(maxlen=MAX_LINES)
        self.command = code_view("Command")
        self.command.setFixedWidth(300)
        self.command.setPlaceholderText("The command appears here once a model runs.")
        self.search = QLineEdit(placeholderText="Search the log", clearButtonEnabled=True)
        self.search.setAccessibleName("Search the log")
        self.search.setMinimumWidth(160)
        self.search.textChanged.connect(self._start_over)
        QShortcut(QKeySequence.StandardKey.Find, self).activated.connect(self.search.setFocus)
        self.lines = code_view("Engine log")
        self.lines.setMaximumBlockCount(MAX_LINES)
        # Wrapped, a screenful is a few thousand characters to lay out, however long its lines.
        self.lines.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self._following = True
        self.lines.verticalScrollBar().valueChanged.connect(self._note_place)
        self.lines.verticalScrollBar().rangeChanged.connect(self._follow)
        self._timer = QTimer(self, interval=_REFRESH_MS)
        self._timer.timeout.connect(self._catch_up)
        copy_command = copy_button("Copy the command", self.command.toPlainText, "Copy")
        copy_log = copy_button("Copy the log", lambda: log.text, "Copy")
        grid = QGridLayout(self)
        grid.setHorizontalSpacing(WIDE)
        grid.setVerticalSpacing(GAP)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.addLayout(row(label("Log", "strong"), STRETCH, self.search, copy_log), 0, 0)
        grid.addWidget(self.lines, 1, 0)
        grid.addLayout(row(label("Command", "strong"), STRETCH, copy_command), 0, 1)
        grid.addWidget(self.command, 1, 1)
        grid.setColumnStretch(0, 1)

    def show_command(self, argv: Sequence[str]) -> None:
        self.command.setPlainText(write_command(argv, OWN_SHELL) if argv else "")

    def showEvent(self, event: QShowEvent) -> None:
        self._start_over()
        self._timer.start()

    def hideEvent(self, event: QHideEvent) -> None:
        self._timer.stop()

    def _start_over(self) -> None:
        self._seen = 0
        self._waiting.clear()
        self.lines.clear()
        self._following = True
        self.lines.setPlaceholderText("No line has that." if self.search.text() else _EMPTY)
        self._catch_up()

    def _catch_up(self) -> None:
        lines, self._seen = self._log.since(self._seen)
        words = self.search.text().casefold()
        self._waiting.extend(line for line in lines if words in line.casefold())
        room = MAX_LINES - self.lines.blockCount()
        if not room and len(self._waiting) > _ADDED_AT_ONCE:  # a flood: filling afresh is quicker
            self._start_over()
            return
        count = min(len(self._waiting), _ADDED_AT_ONCE, room + _DROPPED_AT_ONCE)
        if count:
            self._append([self._waiting.popleft() for _ in range(count)])
        self._timer.setInterval(_BEHIND_MS if self._waiting else _REFRESH_MS)

    def _append(self, lines: list[str]) -> None:
        """One edit, of which Qt lays out only what comes into view."""
        document = self.lines.document()
        following = self._following
        cursor = QTextCursor(document)
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.insertText("\n".join(lines if document.isEmpty() else ["", *lines]))
        self._following = following
        self._follow()

    def _note_place(self, value: int) -> None:
        self._following = value == self.lines.verticalScrollBar().maximum()

    def _follow(self) -> None:
        """The end stays in view, also when a failure's banner takes room from the log."""
        if self._following:
            bar = self.lines.verticalScrollBar()
            bar.setValue(bar.maximum())
