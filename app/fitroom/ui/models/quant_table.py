"""A row for each quant: its size, quality, fit and speed, with Try on and Run."""

from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import (
    QModelIndex,
    QPersistentModelIndex,
    QRectF,
    QSignalBlocker,
    Qt,
    QTimer,
    Signal,
)
from PySide6.QtGui import QColor, QKeyEvent, QPainter, QPaintEvent, QPalette, QResizeEvent
from PySide6.QtWidgets import (
    QHeaderView,
    QPushButton,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableWidget,
    QTableWidgetItem,
)

from fitroom.domain import units
from fitroom.domain.machine import Machine
from fitroom.domain.plan import Verdict
from fitroom.domain.plan_words import range_words, speed_words, verdict_words
from fitroom.ui.kit import terms
from fitroom.ui.kit.memory_bar import BAR_HEIGHT, MemoryPool, describe, paint_pool, pools
from fitroom.ui.kit.theme import GAP, SMALL, colours
from fitroom.ui.kit.widgets import button, panel, row, tooltip

if TYPE_CHECKING:
    from fitroom.workflows.fitting.browse import View
    from fitroom.workflows.fitting.fit import FitRow

# The title and the explanation of each column, and the longest text that it makes room for.
_COLUMNS = (
    ("Quant", terms.QUANT, "UD-IQ2_XXS"),
    ("Size", "The download. ✓ marks one that is on this computer.", "88.8 GB ✓"),
    ("Quality", terms.QUALITY, "●●●●"),
    ("Fit", "Bars for each GPU, then RAM. Grey is other programs. ≈ marks an approximation.", ""),
    ("Speed", terms.SPEED, "~1888 tok/s"),
    ("", "", "Try on     Run"),
)
QUANT, SIZE, QUALITY, FIT, SPEED, ACTIONS = range(len(_COLUMNS))
_POOLS = Qt.ItemDataRole.UserRole
_ROW_HEIGHT = 38
_MARKER = 3
_PADDING = 20  # what the theme puts around a cell's text
_LONGEST_QUANT = 220
_ROOM_FOR_ACTIONS = 680  # in a narrower table, only the details have the buttons


class _Cell(QStyledItemDelegate):
    """Mutes a row that does not fit, and draws the bars below the words of one that does."""

    def initStyleOption(
        self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        super().initStyleOption(option, index)
        if not index.data(_POOLS):
            option.palette.setColor(QPalette.ColorRole.Text, QColor(colours().muted))
        elif index.column() == FIT:
            option.displayAlignment = Qt.AlignmentFlag.AlignTop | Qt.AlignmentFlag.AlignLeft
            option.font.setPixelSize(12)

    def paint(
        self,
        painter: QPainter,
        option: QStyleOptionViewItem,
        index: QModelIndex | QPersistentModelIndex,
    ) -> None:
        super().paint(painter, option, index)
        if index.column() == QUANT and option.state & QStyle.StateFlag.State_Selected:
            edge = option.rect.adjusted(0, 0, _MARKER - option.rect.width(), 0)
            painter.fillRect(edge, QColor(colours().accent))  # for eyes that miss the tint
        shown: list[MemoryPool] = (index.column() == FIT and index.data(_POOLS)) or []
        area = QRectF(option.rect).adjusted(GAP + 1, 0, -GAP, -GAP + 1)
        for place, pool in enumerate(shown):
            width = (area.width() + SMALL) / len(shown)
            left, height = area.left() + place * width, BAR_HEIGHT - 2
            paint_pool(painter, QRectF(left, area.bottom() - height, width - SMALL, height), pool)


class QuantTable(QTableWidget):
    picked = Signal(str)  # each carries a model's ref
    run_asked = Signal(str)
    try_on_asked = Signal(str)

    def __init__(self) -> None:
        super().__init__(0, len(_COLUMNS))
        self._refs: list[str] = []
        self._empty = "Seeing what fits…"
        self._buttons: list[tuple[QPushButton, QPushButton]] = []
        self.setAccessibleName("Quants")
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTabKeyNavigation(False)
        self.setEditTriggers(self.EditTrigger.NoEditTriggers)
        self.setSelectionBehavior(self.SelectionBehavior.SelectRows)
        self.setSelectionMode(self.SelectionMode.SingleSelection)
        self.setVerticalScrollMode(self.ScrollMode.ScrollPerPixel)
        self.setItemDelegate(_Cell(self))
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)
        header = self.horizontalHeader()
        header.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
        header.setHighlightSections(False)
        for place, (title, meaning, longest) in enumerate(_COLUMNS):
            self.setHorizontalHeaderItem(place, item := QTableWidgetItem(title))
            item.setToolTip(tooltip(meaning))
            self.setColumnWidth(place, self._room_for(longest))
        header.setSectionResizeMode(FIT, QHeaderView.ResizeMode.Stretch)
        self.itemSelectionChanged.connect(self._tell_picked)

    def show_table(self, view: "View", real: bool) -> None:
        """`real` is False for a machine that is only described, where nothing can be run."""
        with QSignalBlocker(self):
            if (refs := [row.model.ref for row in view.table.rows]) != self._refs:
                self._lay_out(refs)
            for place, fit in enumerate(view.table.rows):
                machine = fit.launch.machine if fit.launch else view.fitting.machine
                self._fill(place, fit, machine, view.tags[place])
                fits = bool(fit.plan and fit.plan.verdict is not Verdict.NO)
                for action in self._buttons[place]:
                    action.setEnabled(real and fits)
            if view.row and self.currentRow() != (place := refs.index(view.row.model.ref)):
                self.setCurrentCell(place, QUANT)
                # Once the page has made room for everything that came with this view.
                QTimer.singleShot(0, self, self._centre)

    def say_while_empty(self, words: str) -> None:
        self._empty = words
        self.viewport().update()

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self._refs:
            with QPainter(self.viewport()) as painter:
                painter.setPen(QColor(colours().muted))
                painter.drawText(self.viewport().rect(), Qt.AlignmentFlag.AlignCenter, self._empty)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.setColumnHidden(ACTIONS, self.width() < _ROOM_FOR_ACTIONS)
        super().resizeEvent(event)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter) and self.currentRow() >= 0:
            self._buttons[self.currentRow()][1].click()
        else:
            super().keyPressEvent(event)

    def _centre(self) -> None:
        self.updateGeometries()  # the scroll bar may not know of the new rows yet
        rows_above = self.viewport().height() // _ROW_HEIGHT // 2
        self.verticalScrollBar().setValue((self.currentRow() - rows_above) * _ROW_HEIGHT)

    def _room_for(self, text: str) -> int:
        return self.fontMetrics().horizontalAdvance(text) + _PADDING

    def _lay_out(self, refs: list[str]) -> None:
        self._refs, self._buttons = refs, []
        self.setRowCount(0)
        self.setRowCount(len(refs))
        self.setColumnWidth(QUANT, self._room_for(_COLUMNS[QUANT][2]))
        for place, ref in enumerate(refs):
            for cell in range(len(_COLUMNS)):
                self.setItem(place, cell, QTableWidgetItem())
            try_on = button("Try on", partial(self.try_on_asked.emit, ref), "link", terms.TRY_ON)
            run = button("Run", partial(self.run_asked.emit, ref), "link")
            for action in (try_on, run):
                action.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # the details have them in tab order
                action.setAccessibleName(f"{action.text()} {ref}")
            self._buttons.append((try_on, run))
            self.setCellWidget(place, ACTIONS, panel(row(try_on, run, spacing=0)))

    def _fill(self, place: int, fit: "FitRow", machine: Machine, tag: str) -> None:
        model, plan, quality = fit.model, fit.plan, fit.quality
        name = model.quant + ("  ★" if tag == "recommended" else tag and f" · {tag}")
        size = units.file_size(model.size_bytes)
        shown = pools(plan, machine) if plan and plan.verdict is not Verdict.NO else []
        fit_words = "≈ " * plan.approximate + verdict_words(plan) if plan else fit.problem
        dots, grade = (("●" * quality.level).ljust(4, "○"), quality.label) if quality else ("", "")
        speed = speed_words(plan) if plan else ""
        # What each cell shows, and the same in words, for its tooltip and for a screen reader.
        cells = {
            QUANT: (name, f"{model.quant}, {tag}" if tag else model.quant),
            SIZE: (f"{size} ✓", f"{size}, on this computer") if model.path else (size, size),
            QUALITY: (dots, grade and f"Quality: {grade}"),
            FIT: (fit_words, f"{fit_words}\n{describe(shown)}".strip()),
            SPEED: (speed, speed and plan and f"{speed}, {range_words(plan)}".strip(", ")),
        }
        for cell, (text, words) in cells.items():
            if item := self.item(place, cell):
                item.setText(text)
                item.setToolTip(tooltip(words or ""))
                item.setData(Qt.ItemDataRole.AccessibleTextRole, words)
                item.setData(_POOLS, shown)
        room = min(self._room_for(name), _LONGEST_QUANT)
        self.setColumnWidth(QUANT, max(room, self.columnWidth(QUANT)))

    def _tell_picked(self) -> None:
        if 0 <= self.currentRow() < len(self._refs):
            self.picked.emit(self._refs[self.currentRow()])
