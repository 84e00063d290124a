"""The plain building blocks. Text given to them stays text, whoever wrote it."""

import html
from collections.abc import Callable, Mapping

from PySide6.QtCore import QEvent, QSize, Qt
from PySide6.QtGui import (
    QFont,
    QFontDatabase,
    QGuiApplication,
    QHelpEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
)
from PySide6.QtWidgets import (
    QBoxLayout,
    QFrame,
    QHBoxLayout,
    QLabel,
    QLayout,
    QPlainTextEdit,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QTabWidget,
    QToolTip,
    QVBoxLayout,
    QWidget,
)

from fitroom.ui.kit.theme import GAP, SMALL, WIDE, px

STRETCH = None
Item = QWidget | QLayout | None
_HEADER_HEIGHT = 34  # a button, or two short lines


def set_role(widget: QWidget, role: str) -> None:
    """Give a widget one of the looks in resources/themes/window.qss."""
    if widget.property("role") != role:
        widget.setProperty("role", role)
        widget.style().unpolish(widget)
        widget.style().polish(widget)


def tooltip(text: str) -> str:
    """Qt guesses whether a tooltip is HTML, so make it HTML that shows `text` as it is."""
    return f"<p style='white-space: pre-wrap'>{html.escape(text)}</p>" if text else ""


def label(text: str = "", role: str = "", wrap: bool = False, tip: str = "") -> QLabel:
    widget = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    widget.setProperty("role", role)
    widget.setToolTip(tooltip(tip))
    widget.setAccessibleDescription(tip)
    if wrap:
        widget.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    return widget


class ElidedLabel(QLabel):
    """One line that is cut short, and does not widen the window, when its text is long."""

    def __init__(self, role: str = "") -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText)
        self.setProperty("role", role)

    @property
    def _is_cut(self) -> bool:
        return self.sizeHint().width() > self.width()

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent) and self._is_cut and not self.toolTip():
            QToolTip.showText(event.globalPos(), tooltip(self.text()), self)
            return True
        return super().event(event)

    def minimumSizeHint(self) -> QSize:
        return QSize(0, super().minimumSizeHint().height())

    def paintEvent(self, event: QPaintEvent) -> None:
        area = self.contentsRect()
        text = self.text()
        if self._is_cut:
            text = self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, area.width())
        with QPainter(self) as painter:
            painter.drawText(area, self.alignment(), text)


def show_text(widget: QLabel, text: str) -> None:
    """A label with nothing to say takes no room."""
    widget.setText(text)
    widget.setVisible(bool(text))


class _Button(QPushButton):
    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        """A double click is one press, whichever button has come under the pointer meanwhile.

        Buttons without words, such as arrows, are meant to be pressed in quick succession.
        """
        if not self.text():
            super().mouseDoubleClickEvent(event)


def button(text: str, action: Callable[[], object], role: str = "", tip: str = "") -> QPushButton:
    widget = _Button(text.replace("&", "&&"))
    widget.setProperty("role", role)
    widget.setToolTip(tooltip(tip))
    widget.setAccessibleDescription(tip)
    widget.setAutoDefault(True)  # so that Enter presses it, and not only Space
    widget.setCursor(Qt.CursorShape.PointingHandCursor)
    widget.clicked.connect(lambda: action())
    return widget


def copy_text(text: str) -> None:
    QGuiApplication.clipboard().setText(text)


def code_font() -> QFont:
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    font.setFamilies(["Cascadia Mono", "Consolas", "Menlo", "DejaVu Sans Mono", font.family()])
    font.setPixelSize(px(12))
    return font


def code_view(name: str) -> QPlainTextEdit:
    """Read-only text in a fixed font. `name` is what a screen reader calls it."""
    view = QPlainTextEdit(readOnly=True)
    view.setAccessibleName(name)
    view.setProperty("role", "code")
    view.setFont(code_font())
    return view


def _fill(layout: QBoxLayout, items: tuple[Item, ...], spacing: int, margin: int) -> None:
    layout.setSpacing(spacing)
    layout.setContentsMargins(margin, margin, margin, margin)
    for item in items:
        if item is STRETCH:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item)
        else:
            layout.addWidget(item)


def row(*items: Item, spacing: int = GAP, margin: int = 0) -> QHBoxLayout:
    layout = QHBoxLayout()
    _fill(layout, items, spacing, margin)
    return layout


def column(*items: Item, spacing: int = GAP, margin: int = 0) -> QVBoxLayout:
    layout = QVBoxLayout()
    _fill(layout, items, spacing, margin)
    return layout


def panel(layout: QLayout, role: str = "") -> QFrame:
    frame = QFrame()
    frame.setProperty("role", role)
    frame.setLayout(layout)
    return frame


def card(*items: Item) -> QFrame:
    return panel(column(*items, margin=WIDE), "card")


def rule() -> QFrame:
    return panel(column(), "rule")


def page_header(title: str, *items: Item) -> QFrame:
    """A page's title, at the same height on every page, with its own controls after it."""
    header = panel(row(label(title, "title"), *(items or (STRETCH,)), spacing=WIDE))
    header.setMinimumHeight(_HEADER_HEIGHT)
    header.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
    return header


def tabs(name: str, pages: Mapping[str, QWidget]) -> QTabWidget:
    """`name` is what a screen reader calls it."""
    widget = QTabWidget()
    widget.setAccessibleName(name)
    for title, page in pages.items():
        widget.addTab(page, title)
    return widget


def scrolling(layout: QLayout) -> QScrollArea:
    area = QScrollArea(widgetResizable=True)
    content = panel(layout)
    area.setWidget(content)
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    content.setAutoFillBackground(False)
    area.viewport().setAutoFillBackground(False)
    return area


def clear(layout: QLayout) -> None:
    while (item := layout.takeAt(0)) is not None:
        widget = item.widget()
        if widget is not None:
            widget.hide()
            widget.deleteLater()
        elif (inner := item.layout()) is not None:
            clear(inner)


class Disclosure(QWidget):
    """Detail that stays folded until it is asked for."""

    def __init__(self, title: str, content: QWidget) -> None:
        super().__init__()
        self._title = title
        self._content = content
        self.toggle = button("", lambda: self.set_open(content.isHidden()), "fold")
        self.setLayout(column(row(self.toggle, STRETCH), content, spacing=SMALL))
        self.set_open(False)

    def set_open(self, is_open: bool) -> None:
        self._content.setVisible(is_open)
        self.toggle.setText(f"{'▾' if is_open else '▸'} {self._title}")
        self.toggle.setAccessibleName(f"{self._title}, {'open' if is_open else 'folded'}")
