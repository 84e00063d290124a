"""Keeps a text document equal to a list of blocks, touching only its end."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from PySide6.QtCore import QUrl
from PySide6.QtGui import (
    QColor,
    QFontMetricsF,
    QTextBlockFormat,
    QTextCharFormat,
    QTextCursor,
    QTextDocument,
    QTextFormat,
    QTextImageFormat,
    QTextLength,
    QTextTable,
)

from fitroom.chat.markdown.blocks import Block, BlockKind, NotReady, Span, Style
from fitroom.ui.chat.text import formats
from fitroom.ui.chat.text.typesetter import Line, Picture, Typesetter
from fitroom.ui.kit.theme import colours
from fitroom.ui.kit.widgets import tooltip

LATEX = QTextFormat.Property.UserProperty.value + 1  # of a formula's image: its source
_ROWS = (BlockKind.TABLE_HEAD, BlockKind.TABLE_ROW)
_MATH_PX = formats.TEXT_PX * 1.15  # the math font is small for its size
_Images = dict[Span, Picture | None]


class BlockWriter:
    def __init__(
        self, document: QTextDocument, typesetter: Typesetter, ratio: float, muted: bool
    ) -> None:
        self.blocks: list[Block] = []
        self.ends: list[int] = []  # the position after each block
        self._document, self._typesetter = document, typesetter
        self._muted, self._theme = muted, colours()
        self._cursor = QTextCursor(document)
        self._tables: list[tuple[int, QTextTable]] = []  # each with the index of its first row
        font = QFontMetricsF(document.defaultFont())
        colour = self._theme.muted if muted else self._theme.text
        self._line = Line(_MATH_PX, colour, font.descent(), font.xHeight(), ratio)

    def write(self, wanted: Sequence[Block], first: int) -> None:
        """Blocks before `first` are known to match. Raises NotReady with nothing changed."""
        first = min(first, len(self.blocks))
        while first < min(len(wanted), len(self.blocks)) and wanted[first] == self.blocks[first]:
            first += 1
        if first == len(wanted) == len(self.blocks):
            return
        images = self._images(wanted[first:])
        self._cursor.beginEditBlock()
        both = first < min(len(wanted), len(self.blocks))
        if both and (added := _added_spans(self.blocks[first], wanted[first])) is not None:
            # Adding to a paragraph, rather than writing it again, keeps a selection in it.
            self._truncate(first + 1)
            self._spans(wanted[first], added, images)
            self.blocks[first], self.ends[first] = wanted[first], self._cursor.position()
        else:
            self._truncate(first)
        for block in wanted[len(self.blocks) :]:
            add = self._row if block.kind in _ROWS else self._paragraph
            add(block, images)
            self._cursor.movePosition(QTextCursor.MoveOperation.End)
            self.blocks.append(block)
            self.ends.append(self._cursor.position())
        self._cursor.endEditBlock()

    def _images(self, blocks: Sequence[Block]) -> _Images:
        spans = chain.from_iterable(chain(b.spans, *(c.spans for c in b.cells)) for b in blocks)
        formulas = {span: None for span in spans if span.style and span.style & Style.MATH}
        images: _Images = {}
        for span in formulas:
            with suppress(NotReady):  # order them all before waiting for any
                display = bool(span.style & Style.DISPLAY)
                images[span] = self._typesetter.formula(span.text, display, self._line)
        if len(images) < len(formulas):
            raise NotReady
        return images

    def _truncate(self, count: int) -> None:
        cursor = self._cursor
        if count < len(self.blocks):
            rows = 0  # to take from a table whose head stays
            while count + rows < len(self.blocks) and self._continues_table(count + rows):
                rows += 1
            cursor.setPosition(self.ends[count + rows - 1] if count else 0)
            cursor.movePosition(QTextCursor.MoveOperation.End, QTextCursor.MoveMode.KeepAnchor)
            self._tables = [each for each in self._tables if each[0] < count]
            cursor.removeSelectedText()
            if rows:
                table = self._tables[-1][1]
                table.removeRows(table.rows() - rows, rows)
            del self.blocks[count:], self.ends[count:]
            cursor.movePosition(QTextCursor.MoveOperation.End)
            if cursor.atBlockStart():  # Qt gives an empty paragraph the look of what followed it
                self._restyle(self.blocks[-1] if self.blocks else None)

    def _restyle(self, block: Block | None) -> None:
        if block is None or block.kind in _ROWS:
            self._cursor.setBlockFormat(QTextBlockFormat())
            self._cursor.setBlockCharFormat(QTextCharFormat())
        else:
            self._cursor.setBlockFormat(formats.block_format(block))
            self._cursor.setBlockCharFormat(self._format(block, Span("")))

    def _continues_table(self, index: int) -> bool:
        is_row = index > 0 and self.blocks[index].kind is BlockKind.TABLE_ROW
        return is_row and self.blocks[index - 1].kind in _ROWS

    def _paragraph(self, block: Block, images: _Images) -> None:
        plain = self._format(block, Span(""))
        # An empty document, and the end of a table, come with a paragraph to write in.
        if self.blocks and self.blocks[-1].kind not in _ROWS:
            self._cursor.insertBlock(formats.block_format(block), plain)
        else:
            self._restyle(block)
        if block.marker:
            self._cursor.insertText(f"\t{block.marker}\t", plain)
        self._spans(block, block.spans, images)

    def _row(self, block: Block, images: _Images) -> None:
        if block.kind is BlockKind.TABLE_ROW and self.blocks and self.blocks[-1].kind in _ROWS:
            table = self._tables[-1][1]
            table.appendRows(1)
        else:
            table = self._cursor.insertTable(1, len(block.cells), formats.table_format(block))
            self._tables.append((len(self.blocks), table))
        look = formats.cell_format(self._theme, block.kind is BlockKind.TABLE_HEAD)
        for column, content in enumerate(block.cells[: table.columns()]):
            cell = table.cellAt(table.rows() - 1, column)
            cell.setFormat(look)
            self._cursor.setPosition(cell.firstPosition())
            self._cursor.setBlockFormat(formats.cell_text_format(content.align))
            self._spans(block, content.spans, images)

    def _spans(self, block: Block, spans: Sequence[Span], images: _Images) -> None:
        for span in spans:
            if span not in images:
                self._cursor.insertText(span.text, self._format(block, span))
                continue
            marks = "$$" if span.style & Style.DISPLAY else "$"
            source = marks + " ".join(span.text.split()) + marks
            if (image := images[span]) is None:
                self._cursor.insertText(source, self._format(block, span))
            else:
                self._cursor.insertImage(self._image_format(image, source))

    def _format(self, block: Block, span: Span) -> QTextCharFormat:
        muted = self._muted or bool(block.quotes)
        look = formats.span_format(
            self._theme, block.kind, block.level, span.style, span.syntax, muted
        )
        if span.link:
            look = QTextCharFormat(look)
            look.setAnchor(True)
            look.setAnchorHref(span.link)
            look.setToolTip(tooltip(span.link))
            look.setFontUnderline(True)
            look.setForeground(QColor(self._theme.accent))
        return look

    def _image_format(self, picture: Picture, source: str) -> QTextImageFormat:
        image, align = picture.image, QTextCharFormat.VerticalAlignment
        name = f"formula:{image.cacheKey()}"
        self._document.addResource(QTextDocument.ResourceType.ImageResource, QUrl(name), image)
        look = QTextImageFormat()
        look.setName(name)
        look.setWidth(image.deviceIndependentSize().width())
        look.setMaximumWidth(QTextLength(QTextLength.Type.PercentageLength, 100))
        look.setVerticalAlignment(
            align.AlignMiddle if picture.by_its_middle else align.AlignBaseline
        )
        look.setToolTip(tooltip(source))
        look.setProperty(LATEX, source)
        return look


def _added_spans(old: Block, new: Block) -> tuple[Span, ...] | None:
    """What `new` has after all that `old` has; None if it differs in any other way."""
    count = len(old.spans)
    if not 0 < count <= len(new.spans) or old._replace(spans=()) != new._replace(spans=()):
        return None
    was, now = old.spans[-1], new.spans[count - 1]
    if old.spans[:-1] != new.spans[: count - 1] or was[1:] != now[1:]:
        return None
    if was == now:
        return new.spans[count:]
    if was.style & Style.MATH or not now.text.startswith(was.text):
        return None
    return (now._replace(text=now.text[len(was.text) :]), *new.spans[count:])
