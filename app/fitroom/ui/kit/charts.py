"""Bars and lines, with the prediction beside the measurement. Each has a shape of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from PySide6.QtWidgets import QWidget

from fitroom.ui.kit.theme import GAP, WIDE, colours

_ROW = 28
_BAR = 16
_LEGEND = 24
_MARK = 5
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_LEGENDS = {"measured": "Measured", "spread": "Slowest to fastest run", "predicted": "Predicted"}
Words = Callable[[float], str]


@dataclass(frozen=True)
class Datum:
    label: str
    value: float | None  # None is unknown, or a failure
    spread: tuple[float, float] | None = None
    predicted: float | None = None
    x: float = 0  # its place on a line chart
    remark: str = ""
    is_faint: bool = False

    @property
    def reach(self) -> float:
        return max(self.value or 0, self.predicted or 0, *(self.spread or ()))


def _diamond(painter: QPainter, at: QPointF) -> None:
    corners = ((0, -_MARK), (_MARK, 0), (0, _MARK), (-_MARK, 0))
    painter.setPen(QPen(QColor(colours().ram), 1.5))
    painter.setBrush(QColor(colours().surface))
    painter.drawPolygon(QPolygonF([at + QPointF(*corner) for corner in corners]))


def _whisker(painter: QPainter, start: QPointF, end: QPointF) -> None:
    cap = QPointF(0, 3) if start.y() == end.y() else QPointF(3, 0)
    painter.setPen(QPen(QColor(colours().text), 1))
    painter.drawLine(start, end)
    for tip in (start, end):
        painter.drawLine(tip - cap, tip + cap)


def _round_step(span: float, steps: int) -> float:
    power = 10.0 ** math.floor(math.log10(span / steps))
    return next(power * n for n in (1, 2, 5, 10) if power * n * steps >= span)


class _Chart(QWidget):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.data: Sequence[Datum] = ()
        self._words: Words = str
        self.setAccessibleName(name)

    def show_data(self, data: Sequence[Datum], words: Words) -> None:
        """`words` writes a value with its unit."""
        self.data = data
        self._words = words
        said = (
            f"{d.label}: {self._figure(d)}"
            + (f", predicted {words(p)}" if (p := d.predicted) else "")
            for d in data
        )
        self.setAccessibleDescription("\n".join(said))
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.data:
            with QPainter(self) as painter:
                painter.setRenderHint(QPainter.RenderHint.Antialiasing)
                self._paint_legend(painter)
                self._paint_data(painter, max(datum.reach for datum in self.data) or 1)

    def _paint_data(self, painter: QPainter, reach: float) -> None:
        raise NotImplementedError

    def _figure(self, datum: Datum) -> str:
        value = self._words(datum.value) if datum.value is not None else ""
        return "  ".join(filter(None, (value, datum.remark))) or "unknown"

    def _paint_legend(self, painter: QPainter) -> None:
        x = float(self.width())
        for kind in ("predicted", "spread", "measured"):
            if kind != "measured" and not any(getattr(datum, kind) for datum in self.data):
                continue
            x -= self.fontMetrics().horizontalAdvance(_LEGENDS[kind]) + 2
            painter.setPen(QColor(colours().muted))
            painter.drawText(QRectF(x, 0, self.width(), _BAR), _LEFT, _LEGENDS[kind])
            centre = QPointF(x - WIDE, _BAR / 2)
            if kind == "predicted":
                _diamond(painter, centre)
            elif kind == "spread":
                _whisker(painter, centre - QPointF(7, 0), centre + QPointF(7, 0))
            else:
                painter.fillRect(QRectF(centre.x() - 6, 4, 12, 8), QColor(colours().accent))
            x -= 3 * WIDE


class BarChart(_Chart):
    def show_data(self, data: Sequence[Datum], words: Words) -> None:
        self.setFixedHeight(_LEGEND + _ROW * len(data))
        super().show_data(data, words)

    def _paint_data(self, painter: QPainter, reach: float) -> None:
        advance = self.fontMetrics().horizontalAdvance
        left = min(max(advance(datum.label) for datum in self.data) + WIDE, self.width() * 0.4)
        figures = min(max(advance(self._figure(d)) for d in self.data) + WIDE, self.width() * 0.35)
        scale = (self.width() - left - figures - GAP) / reach
        for place, datum in enumerate(self.data):
            top = _LEGEND + place * _ROW
            middle = top + _ROW / 2
            fill = QColor(colours().accent)
            fill.setAlphaF(0.4 if datum.is_faint else 1)
            self._write(painter, QRectF(0, top, left - GAP, _ROW), datum.label)
            self._write(
                painter,
                QRectF(self.width() - figures + GAP, top, figures - GAP, _ROW),
                self._figure(datum),
            )
            painter.setPen(Qt.PenStyle.NoPen)
            for value, colour in ((reach, QColor(colours().raised)), (datum.value or 0, fill)):
                painter.setBrush(colour)
                painter.drawRoundedRect(QRectF(left, middle - _BAR / 2, value * scale, _BAR), 3, 3)
            if datum.spread:
                _whisker(painter, *(QPointF(left + end * scale, middle) for end in datum.spread))
            if datum.predicted:
                _diamond(painter, QPointF(left + datum.predicted * scale, middle))

    def _write(self, painter: QPainter, area: QRectF, text: str) -> None:
        painter.setPen(QColor(colours().text))
        mode = Qt.TextElideMode.ElideMiddle
        painter.drawText(area, _LEFT, self.fontMetrics().elidedText(text, mode, int(area.width())))


class LineChart(_Chart):
    def __init__(self, name: str, x_title: str, x_words: Words) -> None:
        super().__init__(name)
        self._x_title = x_title
        self._x_words = x_words
        self.setFixedHeight(230)

    def _paint_data(self, painter: QPainter, reach: float) -> None:
        step = _round_step(reach, 4)
        levels = [step * n for n in range(math.ceil(reach / step) + 1)]
        left = max(self.fontMetrics().horizontalAdvance(self._words(y)) for y in levels) + WIDE
        plot = QRectF(left, _LEGEND + GAP, self.width() - left - 28, self.height() - 3 * _LEGEND)
        widest = max(datum.x for datum in self.data) or 1

        def at(x: float, y: float) -> QPointF:
            across = x / widest * plot.width()
            up = y / levels[-1] * plot.height()
            return QPointF(plot.left() + across, plot.bottom() - up)

        for level in levels:
            painter.setPen(QPen(QColor(colours().border), 1))
            painter.drawLine(at(0, level), at(widest, level))
            painter.setPen(QColor(colours().muted))
            beside = QRectF(0, at(0, level).y() - GAP, left - GAP, _BAR)
            painter.drawText(beside, _RIGHT, self._words(level))
        self._paint_x_axis(painter, plot, [(at(d.x, 0).x(), self._x_words(d.x)) for d in self.data])
        predicted = [at(d.x, d.predicted) for d in self.data if d.predicted]
        measured = [at(d.x, d.value) for d in self.data if d.value is not None]
        painter.setPen(QPen(QColor(colours().ram), 1.5, Qt.PenStyle.DashLine))
        painter.drawPolyline(predicted)
        for point in predicted:
            _diamond(painter, point)
        painter.setPen(QPen(QColor(colours().accent), 2))
        painter.setBrush(QColor(colours().accent))
        painter.drawPolyline(measured)
        for point in measured:
            painter.drawEllipse(point, 3, 3)
        for datum in self.data:
            if datum.spread:
                _whisker(painter, *(at(datum.x, end) for end in datum.spread))

    def _paint_x_axis(
        self, painter: QPainter, plot: QRectF, ticks: list[tuple[float, str]]
    ) -> None:
        centred = Qt.AlignmentFlag.AlignCenter
        clear_from = -math.inf
        for x, text in ticks:
            half = self.fontMetrics().horizontalAdvance(text) / 2 + 2
            if x - half > clear_from:
                painter.drawText(QRectF(x - half, plot.bottom() + 4, 2 * half, _BAR), centred, text)
                clear_from = x + half
        below = QRectF(plot.left(), self.height() - _BAR - 2, plot.width(), _BAR)
        painter.drawText(below, centred, self._x_title)
