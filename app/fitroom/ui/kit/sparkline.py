"""A small chart of one figure over the last minutes, from zero upwards."""

from collections.abc import Sequence

from PySide6.QtCore import QPointF, QSize
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from PySide6.QtWidgets import QSizePolicy, QWidget

from fitroom.ui.kit.theme import colours

Series = Sequence[tuple[float, float | None]]  # seconds, and a value or a gap
_HEADROOM = 1.15
_INSET = 2
_LEAST_SPAN_S = 60  # a short history is stretched, so that it is not a sliver at the edge


class Sparkline(QWidget):
    def __init__(self, name: str = "Chart", span_s: float = 300) -> None:
        super().__init__()
        self.series: Series = ()
        self._span_s = span_s
        self._ceiling: float | None = None
        self.setAccessibleName(name)
        self.setMinimumSize(48, 16)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def sizeHint(self) -> QSize:
        return QSize(72, 18)

    def show_series(self, series: Series, ceiling: float | None = None) -> None:
        """The last point is at the right edge. Without a ceiling, the highest value sets it."""
        series = series if any(value is not None for _, value in series) else ()
        if (series, ceiling) != (self.series, self._ceiling):
            self.series = series
            self._ceiling = ceiling
            self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        floor = self.height() - _INSET
        theme = colours()
        line = QColor(theme.accent)
        fill = QColor(theme.accent)
        fill.setAlpha(48)
        with QPainter(self) as painter:
            painter.setPen(QColor(theme.border))
            painter.drawLine(0, floor, self.width(), floor)
            for points in self._stretches(floor):
                ground = [QPointF(points[-1].x(), floor), QPointF(points[0].x(), floor)]
                painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
                painter.setPen(QPen(QColor(0, 0, 0, 0)))
                painter.setBrush(fill)
                painter.drawPolygon(QPolygonF(points + ground))
                painter.setRenderHint(QPainter.RenderHint.Antialiasing)
                painter.setPen(QPen(line, 1))  # a wider pen takes Qt's slow path
                painter.drawPolyline(QPolygonF(points))

    def _stretches(self, floor: int) -> list[list[QPointF]]:
        """The runs of points between gaps, without those in the middle of a flat line."""
        highest = max((value or 0 for _, value in self.series), default=0)
        top = max(self._ceiling or highest * _HEADROOM, highest) or 1
        width = self.width()
        height = floor - _INSET
        shown_s = self.series[-1][0] - self.series[0][0] if self.series else 0
        span_s = min(max(shown_s, _LEAST_SPAN_S), self._span_s)
        runs: list[list[tuple[float, int]]] = [[]]
        for at_s, value in self.series:
            x = width * (1 - (self.series[-1][0] - at_s) / span_s)
            if value is None or x < 0:
                runs += [[]] if runs[-1] else []
                continue
            run = runs[-1]
            y = round(floor - height * value / top)
            if not run:
                run.append((x - 3, y))  # so that a lone value can be seen
            elif len(run) > 1 and run[-1][1] == run[-2][1] == y:
                run.pop()
            run.append((x, y))
        return [[QPointF(x, y) for x, y in run] for run in runs if run]
