"""A table in a text document. Qt lays one out whole at every change, so a long one is several."""

import re
from dataclasses import dataclass, field

from PySide6.QtGui import QFont, QFontMetrics, QTextCursor, QTextFormat, QTextLength, QTextTable

from fitroom.chat.markdown.blocks import Block, Cell, Style
from fitroom.chat.markdown.inline import LINE_BREAK
from fitroom.ui.chat.text import formats

MIRRORED = QTextFormat.Property.UserProperty.value + 2  # of a table whose first column is right
ROWS_A_PART = 20
_LONGEST_WORD_PX = 190  # a longer one, such as an address, is broken
_WIDEST_PX = 420
_WORD = re.compile("[^\\s\u2e80-\uffff]+")  # Chinese and Japanese break anywhere


@dataclass
class _Part:
    first: int  # the index of its first row among the blocks
    table: QTextTable
    look: tuple[object, ...] = ()


@dataclass
class Table:
    first: int
    head: Block
    mirrored: bool
    font: QFont
    parts: list[_Part] = field(default_factory=list)
    # By row, and then by column: the most that any row up to that one needs, and would like.
    _needs: list[list[int]] = field(default_factory=list)
    _wishes: list[list[int]] = field(default_factory=list)

    overflows: bool = False

    def __post_init__(self) -> None:
        bold = QFont(self.font)
        bold.setBold(True)
        self._metrics = QFontMetrics(bold)

    def add_row(self, block: Block, end: QTextCursor) -> list[tuple[Cell, QTextTable, int]]:
        """Return each cell with its table and column, from left to right."""
        cells = block.cells[:: -1 if self.mirrored else 1]
        count = len(self._needs)
        if count % ROWS_A_PART:
            self.parts[-1].table.appendRows(1)
        else:
            self.parts.append(_Part(self.first + count, end.insertTable(1, len(cells))))
        _extend(self._needs, [self._longest_word(cell) for cell in cells])
        if count < ROWS_A_PART:
            _extend(self._wishes, [self._longest_line(cell) for cell in cells])
        return [(cell, self.parts[-1].table, column) for column, cell in enumerate(cells)]

    def keep(self, count: int) -> None:
        """Forget the blocks from `count` on. The parts that begin there have left the document."""
        self.parts = [part for part in self.parts if part.first < count]
        last = self.parts[-1]
        extra = last.first + last.table.rows() - count
        if extra > 0:
            last.table.removeRows(last.table.rows() - extra, extra)
        del self._needs[count - self.first :], self._wishes[count - self.first :]

    def end_of_part(self, index: int) -> int:
        """The index after the last row of the part that goes on at `index`; else `index`."""
        part = next(part for part in reversed(self.parts) if part.first < index)
        return max(part.first + part.table.rows(), index)

    def lay_out(self, width: int, since: int = 0) -> None:
        room = width - formats.left_edge(self.head) - 2
        for part in self.parts:
            rows = part.first + part.table.rows() - self.first
            if self.first + rows >= since:
                widths = _shared_out(room, self._needs[rows - 1], self._wishes[-1])
                self.overflows = sum(widths) > room
                ends = (part is self.parts[0], part is self.parts[-1])
                if part.look != (widths, ends):
                    part.look = (widths, ends)
                    look = formats.table_format(self.head, self.mirrored, *ends)
                    fixed = QTextLength.Type.FixedLength
                    look.setColumns(len(widths))
                    look.setColumnWidthConstraints([QTextLength(fixed, px) for px in widths])
                    look.setProperty(MIRRORED, self.mirrored)
                    part.table.setFormat(look)

    def _longest_word(self, cell: Cell) -> int:
        longest = max(_WORD.findall(_measured(cell)), key=len, default="")
        return min(self._width(longest), _LONGEST_WORD_PX)

    def _longest_line(self, cell: Cell) -> int:
        return min(self._width(max(_measured(cell).split(LINE_BREAK), key=len)), _WIDEST_PX)

    def _width(self, text: str) -> int:
        return max(self._metrics.horizontalAdvance(text[:80]), 16) + 2 * formats.CELL_PADDING_PX + 4


def _measured(cell: Cell) -> str:
    """A formula counts as its symbols, so that the columns do not move once it is drawn."""
    return "".join(
        re.sub(r"\\[a-zA-Z]+|[\s{}^_]+", "n", span.text) if span.style & Style.MATH else span.text
        for span in cell.spans
    )


def _extend(most: list[list[int]], row: list[int]) -> None:
    most.append(list(map(max, most[-1], row)) if most else row)


def _shared_out(room: int, needs: list[int], wanted: list[int]) -> list[int]:
    """In proportion to what each wants, but no column gets less than it needs."""
    widths = list(needs)
    sharing = set(range(len(needs)))
    while sharing:
        scale = room / sum(wanted[column] for column in sharing)
        short = {c for c in sharing if wanted[c] * scale < needs[c]}
        if not short:
            return [int(wanted[c] * scale) if c in sharing else px for c, px in enumerate(widths)]
        room -= sum(needs[column] for column in short)
        sharing -= short
    return widths
