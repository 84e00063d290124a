"""The parts of a parsed message. Each block becomes one paragraph, or one row of a table."""

from enum import Enum, IntFlag, auto
from typing import NamedTuple


class NotReady(Exception):
    """Something slow, such as a lexer or a formula, is being made on another thread."""


class Style(IntFlag):
    PLAIN = 0
    BOLD = auto()
    ITALIC = auto()
    STRUCK = auto()
    CODE = auto()
    MATH = auto()  # its text is LaTeX
    DISPLAY = auto()  # with MATH: typeset in display style


class BlockKind(Enum):
    TEXT = auto()
    LINE = auto()  # of text that is not Markdown
    HEADING = auto()
    RULE = auto()
    MATH = auto()
    CODE_START = auto()  # its text is the language
    CODE = auto()
    CODE_END = auto()
    TABLE_HEAD = auto()
    TABLE_ROW = auto()


CODE_KINDS = (BlockKind.CODE_START, BlockKind.CODE, BlockKind.CODE_END)


class Span(NamedTuple):
    text: str
    style: Style = Style.PLAIN
    link: str = ""
    syntax: str = ""  # in code: keyword, string, comment…


class Cell(NamedTuple):
    spans: tuple[Span, ...]
    align: str = "left"


class Block(NamedTuple):
    kind: BlockKind
    spans: tuple[Span, ...] = ()
    indent: int = 0  # how many lists it is in
    quotes: int = 0
    marker: str = ""  # a bullet or a number
    level: int = 0  # of a heading
    cells: tuple[Cell, ...] = ()
    runs_on: bool = False  # whether it is part of a very long line that continues in the next block

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)
