"""A pop-up list of the models on this computer, each with its profile, fit and speed."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QCloseEvent, QKeyEvent
from PySide6.QtWidgets import QFrame, QHeaderView, QLineEdit, QTreeWidget, QTreeWidgetItem, QWidget

from fitroom.chat.conversation import ModelChoice
from fitroom.chat.model_list import ModelRow, list_models
from fitroom.core.feed import Feed
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.theme import GAP, SMALL
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import column, label, show_text, tooltip
from fitroom.ui.runtime import Runtime

_COLUMNS = {"Model": 0, "Profile": 110, "Fit": 170, "Speed": 100}
_WIDTH_PX = 720
_HEIGHT_PX = 320
_NONE = "No model is on this computer yet. The Models page finds one that fits."


class ModelPicker(QFrame):
    def __init__(
        self, under: QWidget, runtime: Runtime, chosen: Callable[[ModelChoice], object]
    ) -> None:
        super().__init__(under.window(), Qt.WindowType.Popup)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setProperty("role", "card")
        self._chosen = chosen
        self._rows: tuple[ModelRow, ...] = ()
        self.filter = QLineEdit(placeholderText="Find a model")
        self.filter.setAccessibleName("Find a model")
        self.filter.textChanged.connect(self._narrow)
        self.table = QTreeWidget()
        self.table.setRootIsDecorated(False)
        self.table.setUniformRowHeights(True)
        self.table.setAccessibleName("Models")
        self.table.setHeaderLabels(list(_COLUMNS))
        self.table.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.table.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        for index, width in enumerate(_COLUMNS.values()):
            self.table.setColumnWidth(index, width)
        self.table.header().setStretchLastSection(False)
        self.table.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.table.itemClicked.connect(self._choose)
        self._note = label("Looking for models…", "muted", wrap=True)
        self.setLayout(column(self.filter, self.table, self._note, margin=GAP))
        self._place(under)
        self.filter.setFocus()
        rows: Feed[tuple[ModelRow, ...] | None] = Feed(None)
        watch(rows, self, self._show_rows)
        self._job = Job(self, lambda error: show_text(self._note, error.message))
        self._job.start(partial(list_models, runtime.client, runtime.answers.models, rows.publish))

    def _place(self, under: QWidget) -> None:
        at = under.mapToGlobal(QPoint(0, under.height() + SMALL))
        room = under.window().geometry()
        if at.y() + _HEIGHT_PX > room.bottom():
            at.setY(max(at.y() - _HEIGHT_PX - under.height() - 2 * SMALL, room.top()))
        x = max(min(at.x(), room.right() - _WIDTH_PX - GAP), room.left())
        self.setGeometry(x, at.y(), _WIDTH_PX, _HEIGHT_PX)

    def _show_rows(self, rows: tuple[ModelRow, ...] | None) -> None:
        if rows is None:
            return
        before = self._rows
        self._rows = rows
        for index, row in enumerate(rows):
            if before[index : index + 1] != (row,):
                item = self.table.topLevelItem(index) or QTreeWidgetItem(self.table)
                title = row.choice.title + ("  ✓" if row.is_running else "")
                for number, text in enumerate((title, row.profile, row.fit, row.speed)):
                    item.setText(number, text)
                    item.setToolTip(number, tooltip(text if number else row.choice.ref))
        if not before:
            show_text(self._note, "" if rows else _NONE)
            self._narrow()

    def _narrow(self) -> None:
        words = self.filter.text().casefold().split()
        first = None
        for index, row in enumerate(self._rows):
            item = self.table.topLevelItem(index)
            text = f"{row.choice.title} {row.profile}"
            if item is not None:
                item.setHidden(not all(word in text.casefold() for word in words))
                first = first or (None if item.isHidden() else item)
        if first:
            self.table.setCurrentItem(first)

    def _choose(self, item: QTreeWidgetItem | None) -> None:
        if item is not None and not item.isHidden():
            self.close()
            self._chosen(self._rows[self.table.indexOfTopLevelItem(item)].choice)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Up, Qt.Key.Key_Down):
            self.table.keyPressEvent(event)
        elif event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self._choose(self.table.currentItem())
        else:
            super().keyPressEvent(event)

    def closeEvent(self, event: QCloseEvent) -> None:
        self._job.cancel()
