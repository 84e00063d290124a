"""A selection as plain text: each formula as its LaTeX, and a table as rows with tabs."""

from itertools import groupby

from PySide6.QtGui import QTextBlock, QTextCursor

from fitroom.chat.markdown.inline import LINE_BREAK
from fitroom.ui.chat.text.tables import MIRRORED
from fitroom.ui.chat.text.writer import LATEX

_Row = tuple[int, int, bool]  # where its table begins, its number, and whether it is mirrored


def selected_text(selection: QTextCursor) -> str:
    start = selection.selectionStart()
    end = selection.selectionEnd()
    columns = None
    if selection.hasComplexSelection():  # a rectangle of cells
        table = selection.currentTable()
        corners = (table.cellAt(start), table.cellAt(end))
        rows = sorted(c.row() for c in corners)
        numbers = sorted(c.column() for c in corners)
        start = table.cellAt(rows[0], numbers[0]).firstPosition()
        end = table.cellAt(rows[1], numbers[1]).lastPosition()
        columns = range(numbers[0], numbers[1] + 1)
    pieces: list[tuple[_Row | None, str]] = []
    block = selection.document().findBlock(start)
    while block.isValid() and block.position() <= end:
        text = _text_of(block, start, end)
        table = QTextCursor(block).currentTable()
        if table:
            cell = table.cellAt(block.position())
            row = (table.firstPosition(), cell.row(), table.format().boolProperty(MIRRORED))
            if columns is None or cell.column() in columns:
                pieces.append((row, " ".join(text.split())))
        elif block.text() or not (_is_cell(block.previous()) or _is_cell(block.next())):
            pieces.append((None, text.replace(LINE_BREAK, "\n")))
        block = block.next()
    lines = []
    for place, group in groupby(pieces, key=lambda piece: piece[0]):
        texts = [text for _, text in group]
        lines += ["\t".join(texts[:: -1 if place[2] else 1])] if place else texts
    return "\n".join(lines)


def _is_cell(block: QTextBlock) -> bool:
    return block.isValid() and QTextCursor(block).currentTable() is not None


def _text_of(block: QTextBlock, start: int, end: int) -> str:
    cursor = QTextCursor(block)
    pieces = []
    for run in block.textFormats():
        first = block.position() + run.start
        begins = max(first, start)
        if begins < (ends := min(first + run.length, end)):
            cursor.setPosition(begins)
            cursor.setPosition(ends, QTextCursor.MoveMode.KeepAnchor)
            latex = run.format.stringProperty(LATEX)
            pieces.append(latex * (ends - begins) or cursor.selectedText())
    return "".join(pieces)
