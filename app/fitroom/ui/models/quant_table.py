"""A row for each quant: its size, quality, fit and speed, with Try on and Run."""

from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QRectF, QSignalBlocker, Qt, Signal
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import (
    QHeaderView,
    QPushButton,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableWidget,
    QTableWidgetItem,
)

from fitroom.domain import units
from fitroom.domain.machine import Machine
from fitroom.domain.plan import Verdict
from fitroom.domain.plan_words import speed_words, verdict_words
from fitroom.ui.kit import terms
from fitroom.ui.kit.memory_bar import BAR_HEIGHT, Pool, describe, paint_pool, pools
from fitroom.ui.kit.theme import GAP, SMALL, colours
from fitroom.ui.kit.widgets import button, panel, row, tooltip

if TYPE_CHECKING:
    from fitroom.workflows.fitting.browse import View
    from fitroom.workflows.fitting.fit import FitRow

# The title, the width and the explanation of each column. The first one stretches.
_COLUMNS = (
    ("Quant", 0, terms.QUANT),
    ("Size", 86, "The download. ✓ marks one that is on this computer."),
    ("Quality", 72, terms.QUALITY),
    ("Fit", 224, "Bars for each GPU, then RAM. Grey is other programs. ≈ marks an approximation."),
    ("Speed", 92, terms.SPEED),
    ("", 112, ""),
)
QUANT, SIZE, QUALITY, FIT, SPEED, ACTIONS = range(len(_COLUMNS))
_POOLS = Qt.ItemDataRole.UserRole


class _FitCell(QStyledItemDelegate):
    def initStyleOption(
        self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        super().initStyleOption(option, index)
        if index.data(_POOLS):
            option.displayAlignment = Qt.AlignmentFlag.AlignTop | Qt.AlignmentFlag.AlignLeft

    def paint(
        self,
        painter: QPainter,
        option: QStyleOptionViewItem,
        index: QModelIndex | QPersistentModelIndex,
    ) -> None:
        super().paint(painter, option, index)
        shown: list[Pool] = index.data(_POOLS) or []
        area = QRectF(option.rect).adjusted(GAP + 1, 0, -GAP, -GAP + 1)
        for place, pool in enumerate(shown):
            width = (area.width() + SMALL) / len(shown)
            left, height = area.left() + place * width, BAR_HEIGHT - 2
            paint_pool(painter, QRectF(left, area.bottom() - height, width - SMALL, height), pool)


class QuantTable(QTableWidget):
    picked = Signal(str)  # each carries a model's ref
    run = Signal(str)
    try_on = Signal(str)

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
        self.setItemDelegateForColumn(FIT, _FitCell(self))
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(38)
        header = self.horizontalHeader()
        header.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft)
        header.setHighlightSections(False)
        header.setMinimumSectionSize(70)
        for place, (title, width, meaning) in enumerate(_COLUMNS):
            self.setHorizontalHeaderItem(place, item := QTableWidgetItem(title))
            item.setToolTip(tooltip(meaning))
            header.resizeSection(place, width)
        header.setSectionResizeMode(QUANT, QHeaderView.ResizeMode.Stretch)
        self.itemSelectionChanged.connect(self._tell_picked)

    def show_table(self, view: "View", selected: str, real: bool) -> None:
        """`real` is False for a machine that is only described, where nothing can be run."""
        with QSignalBlocker(self):
            if (refs := [row.model.ref for row in view.table.rows]) != self._refs:
                self._lay_out(refs)
            for place, fit in enumerate(view.table.rows):
                self._fill(place, fit, view.fitting.machine, view.tags[place])
                fits = bool(fit.plan and fit.plan.verdict is not Verdict.NO)
                for action in self._buttons[place]:
                    action.setEnabled(real and fits)
            if selected in refs and self.currentRow() != refs.index(selected):
                self.setCurrentCell(refs.index(selected), QUANT)
                self.scrollTo(self.currentIndex(), self.ScrollHint.PositionAtCenter)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self._refs:
            with QPainter(self.viewport()) as painter:
                painter.setPen(QColor(colours().muted))
                painter.drawText(self.viewport().rect(), Qt.AlignmentFlag.AlignCenter, self._empty)

    def say_while_empty(self, words: str) -> None:
        self._empty = words
        self.viewport().update()

    def _lay_out(self, refs: list[str]) -> None:
        self._refs, self._buttons = refs, []
        self.setRowCount(0)
        self.setRowCount(len(refs))
        for place, ref in enumerate(refs):
            for cell in range(len(_COLUMNS)):
                self.setItem(place, cell, QTableWidgetItem())
            try_on = button("Try on", partial(self.try_on.emit, ref), "link", terms.TRY_ON)
            run = button("Run", partial(self.run.emit, ref), "link")
            for action in (try_on, run):
                action.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # the details have them in tab order
                action.setAccessibleName(f"{action.text()} {ref}")
            self._buttons.append((try_on, run))
            self.setCellWidget(place, ACTIONS, panel(row(try_on, run, spacing=0)))

    def _fill(self, place: int, fit: "FitRow", machine: Machine, tag: str) -> None:
        model, plan, quality = fit.model, fit.plan, fit.quality
        mark = "  ★" if tag == "recommended" else tag and f"  · {tag}"
        shown = pools(plan, machine) if plan and plan.verdict is not Verdict.NO else []
        fit_words = "≈ " * plan.approximate + verdict_words(plan) if plan else fit.problem
        cells = {
            QUANT: (model.quant + mark, f"{model.quant} {tag}"),
            SIZE: (units.file_size(model.size_bytes) + " ✓" * bool(model.path), ""),
            QUALITY: (("●" * quality.level).ljust(4, "○") if quality else "", terms.QUALITY),
            FIT: (fit_words, describe(shown) or fit_words),
            SPEED: (speed_words(plan) if plan else "", terms.SPEED),
        }
        for cell, (text, meaning) in cells.items():
            if item := self.item(place, cell):
                item.setText(text)
                item.setToolTip(tooltip(meaning))
                item.setData(_POOLS, shown if cell == FIT else None)
                item.setData(
                    Qt.ItemDataRole.ForegroundRole, None if shown else QColor(colours().muted)
                )

    def _tell_picked(self) -> None:
        if 0 <= self.currentRow() < len(self._refs):
            self.picked.emit(self._refs[self.currentRow()])
