"""A message's text: selectable, as tall as it needs, and written a slice of time at once."""

import math
import time

from PySide6.QtCore import QMimeData, QRect, Qt, QTimer, QUrl, Signal
from PySide6.QtGui import (
    QColor,
    QDesktopServices,
    QImage,
    QPainter,
    QPaintEvent,
    QTextOption,
)
from PySide6.QtWidgets import QTextBrowser

from fitroom.chat.markdown.blocks import BlockKind, NotReady
from fitroom.chat.markdown.inline import is_web_link
from fitroom.chat.markdown.parse import parse_markdown
from fitroom.chat.markdown.plain import parse_plain
from fitroom.chat.markdown.stream import BlockStream
from fitroom.ui.chat.text.copying import selected_text
from fitroom.ui.chat.text.decor import CODE_TITLE_PX, Decor
from fitroom.ui.chat.text.formats import TEXT_PX
from fitroom.ui.chat.text.typesetter import Typesetter
from fitroom.ui.chat.text.writer import BlockWriter
from fitroom.ui.kit.collector import keep_collections_short
from fitroom.ui.kit.theme import colours, px

_SLICE_S = 0.008
_BLOCKS_AT_ONCE = 10
_WAIT_MS = 20  # between looks at whether the typesetter is done
_SCROLL_BAR_PX = 12


class Body(QTextBrowser):
    grew = Signal()  # by itself, after `show_text` had returned
    reached = Signal(QRect)  # the user moved the caret here

    def __init__(
        self, name: str, typesetter: Typesetter, markdown: bool = True, muted: bool = False
    ) -> None:
        super().__init__(openLinks=False)
        self.setUndoRedoEnabled(False)
        self.setProperty("role", "bare")
        self.setAccessibleName(name)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        keyboard = Qt.TextInteractionFlag.TextSelectableByKeyboard
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextBrowserInteraction | keyboard)
        font = self.font()
        font.setPixelSize(px(TEXT_PX))
        self.setFont(font)
        self.document().setDefaultFont(font)
        self.document().setDocumentMargin(0)
        self.setTabStopDistance(32)
        self.setFixedHeight(0)
        self._parse = parse_markdown if markdown else parse_plain
        self._typesetter = typesetter
        self._text = ""
        self._stream = BlockStream(self._parse, typesetter.lexer)
        self._unwritten: int | None = None  # the first block that the document may lack
        self._writer = BlockWriter(self.document(), typesetter, self.devicePixelRatio(), muted)
        self._decor = Decor(self, self._writer)
        self._writing = False
        self._step_px = 1
        # Opaque, so that a new word repaints this alone. Plain text is a question, in its bubble.
        self._backdrop = QColor(colours().window if markdown else colours().selected)
        self.ensurePolished()
        self.viewport().setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self._later = QTimer(self, singleShot=True)
        self._later.timeout.connect(self._go_on)
        self.anchorClicked.connect(_open_link)
        self.cursorPositionChanged.connect(self._caret_moved)

    @property
    def caught_up(self) -> bool:
        return self.has_all_text and not self._writer.undrawn

    @property
    def has_all_text(self) -> bool:
        """Formulas may still stand as their source."""
        return self._unwritten is None and self._stream.read_chars == len(self._text)

    def show_text(self, text: str) -> None:
        if text is not self._text:
            if not text.startswith(self._text):
                self._stream = BlockStream(self._parse, self._typesetter.lexer)
                self._unwritten = 0
            self._text = text
            self._catch_up()

    def grow_by(self, step_px: int) -> None:
        """Growing scrolls and repaints the whole view, so steps of several lines cost less."""
        if step_px != self._step_px:
            self._step_px = step_px
            self._fit()

    def set_width(self, width: int) -> None:
        if width != self.maximumWidth():
            self.document().setLayoutEnabled(False)  # or each of these would lay it all out
            self.setFixedWidth(width)
            self._writer.set_width(width)
            self.document().setTextWidth(width)
            self.document().setLayoutEnabled(True)
            self._fit()
            self._decor.reflow()

    def _go_on(self) -> None:
        self._catch_up()
        self.grew.emit()

    def _catch_up(self) -> None:
        deadline = time.perf_counter() + _SLICE_S
        self._writing = True
        try:
            while not self.has_all_text and time.perf_counter() < deadline:
                if self._unwritten is None:
                    self._unwritten = self._stream.step(self._text)
                count = len(self._writer.blocks) + _BLOCKS_AT_ONCE
                self._write(self._unwritten, count)
                self._unwritten = count if count < len(self._stream.blocks) else None
            if self.has_all_text and (drawn := self._writer.draw_formulas(deadline)) is not None:
                self._fit()
                self._decor.reflow(drawn)
            if self.caught_up:
                self._later.stop()
            else:
                self._later.start(_WAIT_MS if self.has_all_text else 0)
        except NotReady:
            self._later.start(_WAIT_MS)
        finally:
            self._writing = False
            keep_collections_short(self, self._later.isActive())

    def _write(self, first: int, count: int) -> None:
        blocks = self._writer.blocks
        self._writer.write(self._stream.blocks[:count], first)
        if first == 0:  # Qt ignores the first paragraph's own margin
            frame = self.document().rootFrame()
            look = frame.frameFormat()
            margin = CODE_TITLE_PX if blocks and blocks[0].kind is BlockKind.CODE_START else 0
            if look.topMargin() != margin:
                look.setTopMargin(margin)
                frame.setFrameFormat(look)
        self._fit()
        self._decor.update(first)

    def _fit(self) -> None:
        needed = self.document().size().height() if self._writer.blocks else 0
        policy = Qt.ScrollBarPolicy
        wide = self._writer.overflows
        self.setHorizontalScrollBarPolicy(
            policy.ScrollBarAlwaysOn if wide else policy.ScrollBarAlwaysOff
        )
        needed += _SCROLL_BAR_PX * wide
        height = math.ceil(needed / self._step_px) * self._step_px
        if height != self.maximumHeight():
            self.setFixedHeight(height)

    def _caret_moved(self) -> None:
        if self.hasFocus() and not self._writing:
            self.reached.emit(self.cursorRect())

    def scrollContentsBy(self, dx: int, dy: int) -> None:
        """Up and down, only the transcript scrolls, even for the moment before this has grown."""
        self.verticalScrollBar().setValue(0)
        if not self._writer.overflows:
            self.horizontalScrollBar().setValue(0)
        super().scrollContentsBy(dx, 0)

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self.viewport()) as painter:
            painter.fillRect(event.rect(), self._backdrop)
            painter.translate(-self.horizontalScrollBar().value(), 0)
            self._decor.paint(painter, event.rect())
        super().paintEvent(event)

    def loadResource(self, kind: int, name: QUrl | str) -> QImage:
        return QImage(1, 1, QImage.Format.Format_Mono)  # with None, Qt would look for a file

    def createMimeDataFromSelection(self) -> QMimeData:
        data = QMimeData()
        data.setText(selected_text(self.textCursor()))
        return data


def _open_link(address: QUrl) -> None:
    if is_web_link(address.toString()):
        QDesktopServices.openUrl(address)
