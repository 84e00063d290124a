"""What a text document cannot draw: the boxes of code with their Copy, quote bars and rules."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from PySide6.QtCore import QPoint, QRect, QRectF
from PySide6.QtGui import QColor, QPainter
from PySide6.QtWidgets import QPushButton, QTextEdit

from fitroom.chat.markdown.blocks import CODE_KINDS, Block, BlockKind
from fitroom.ui.chat.text.formats import INDENT_PX, left_edge
from fitroom.ui.chat.text.writer import BlockWriter
from fitroom.ui.kit.icons import copy_button
from fitroom.ui.kit.theme import colours

CODE_TITLE_PX = 8  # the box begins this far above the language's name


@dataclass
class _Shape:
    kind: str  # code, quote or rule
    first: int  # blocks
    last: int
    rect: QRectF | None = None  # None until it is next needed


class Decor:
    def __init__(self, view: QTextEdit, writer: BlockWriter) -> None:
        self._view = view
        self._writer = writer
        self._shapes: list[_Shape] = []  # in the order of their last blocks
        self._buttons: dict[int, QPushButton] = {}  # by the block that starts the code

    def update(self, first: int) -> None:
        """Follow the writer, whose blocks from `first` on may have changed."""
        blocks = self._writer.blocks
        first = min(first, len(blocks))
        start = bisect_left(self._shapes, first - 1, key=lambda shape: shape.last)
        latest = {shape.kind: shape for shape in self._shapes[start:] if shape.first < first}
        fresh = list(latest.values())
        for shape in fresh:
            shape.last = first - 1
            shape.rect = None
        for index in range(first, len(blocks)):
            for kind, joins in _shapes_of(blocks[index]):
                if joins and kind in latest and latest[kind].last == index - 1:
                    latest[kind].last = index
                else:
                    latest[kind] = _Shape(kind, index, index)
                    fresh.append(latest[kind])
        self._shapes[start:] = sorted(fresh, key=lambda shape: shape.last)
        boxes = {shape.first: shape for shape in fresh if shape.kind == "code"}
        for index in list(takewhile(lambda index: index >= first, reversed(self._buttons))):
            if index not in boxes:
                self._buttons.pop(index).deleteLater()
        for shape in boxes.values():
            self._place_button(shape)

    def reflow(self, first: int = 0) -> None:
        """The blocks from `first` on may have moved."""
        for shape in self._shapes[bisect_left(self._shapes, first, key=lambda shape: shape.last) :]:
            shape.rect = None
            if shape.kind == "code":
                self._place_button(shape)

    def paint(self, painter: QPainter, dirty: QRect) -> None:
        if not self._shapes:
            return
        top = self._view.cursorForPosition(QPoint(0, dirty.top() - INDENT_PX)).position()
        index = bisect_left(self._writer.ends, top)
        start = bisect_left(self._shapes, index - 1, key=lambda shape: shape.last)
        theme = colours()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QColor(theme.border))
        painter.setBrush(QColor(theme.surface))
        for shape in self._shapes[start:]:
            rect = self._rect(shape)
            if rect.top() > dirty.bottom() and not self._writer.blocks[shape.first].quotes:
                break
            if shape.kind == "code":  # a tall box is drawn only where it is needed
                near = QRectF(0, dirty.top() - 16, self._view.width(), dirty.height() + 32)
                painter.drawRoundedRect((rect & near).adjusted(0.5, 0.5, -0.5, -0.5), 8, 8)
            else:
                painter.fillRect(rect, QColor(theme.border))

    def _rect(self, shape: _Shape) -> QRectF:
        if shape.rect is None:
            block = self._writer.blocks[shape.first]
            width = self._view.viewport().width()
            top = round(self._bounds(shape.first).top())
            bottom = round(self._bounds(shape.last).bottom())
            left = left_edge(block)
            shape.rect = {
                "code": QRectF(
                    left, top - CODE_TITLE_PX, width - left, bottom - top + CODE_TITLE_PX
                ),
                "quote": QRectF(left_edge(block._replace(quotes=0)), top, 3, bottom - top),
                "rule": QRectF(left, top + 3, width - left, 1),
            }[shape.kind]
            if shape.kind == "quote" and self._writer.mirrored[shape.first]:
                shape.rect.moveRight(width - shape.rect.left())
        return shape.rect

    def _bounds(self, index: int) -> QRectF:
        document = self._view.document()
        block = document.findBlock(self._writer.ends[index])
        return document.documentLayout().blockBoundingRect(block)

    def _place_button(self, shape: _Shape) -> None:
        button = self._buttons.get(shape.first)
        if button is None:
            button = copy_button("Copy code", partial(self._code, shape.first), "Copy")
            button.setParent(self._view.viewport())
            button.adjustSize()
            self._buttons[shape.first] = button
        corner = self._rect(shape).topRight().toPoint()
        corner.setX(corner.x() - self._view.horizontalScrollBar().value())
        button.move(corner.x() - button.width() - 5, corner.y() + 4)
        button.show()  # only now, or it may stay lit by a pointer that is over the corner

    def _code(self, start: int) -> str:
        lines = takewhile(
            lambda block: block.kind is BlockKind.CODE, self._writer.blocks[start + 1 :]
        )
        ended = (line.text if line.runs_on else f"{line.text}\n" for line in lines)
        return "".join(ended).removesuffix("\n")


def _shapes_of(block: Block) -> list[tuple[str, bool]]:
    """The shapes that it lies in, and whether each may have begun in the block before."""
    shapes = [("quote", True)] if block.quotes else []
    if block.kind in CODE_KINDS:
        shapes.append(("code", block.kind is not BlockKind.CODE_START))
    if block.kind is BlockKind.RULE:
        shapes.append(("rule", False))
    return shapes
