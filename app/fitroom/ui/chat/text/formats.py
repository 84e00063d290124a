"""How each kind of block and span looks."""

from functools import lru_cache

from PySide6.QtCore import Qt
from PySide6.QtGui import (
    QColor,
    QFont,
    QTextBlockFormat,
    QTextCharFormat,
    QTextFormat,
    QTextFrameFormat,
    QTextOption,
    QTextTableCellFormat,
    QTextTableFormat,
)

from fitroom.chat.markdown.blocks import CODE_KINDS, Block, BlockKind, Style
from fitroom.ui.kit.theme import DARK, Colours, px
from fitroom.ui.kit.widgets import code_font

TEXT_PX = 14
CODE_PX = 13
INDENT_PX = 26
QUOTE_PX = 14
CODE_PADDING_PX = 14
CELL_PADDING_PX = 7
_COPY_PX = 70
_HEADING_PX = {1: 21, 2: 18, 3: 16}
_MARGINS = {  # above and below; Qt takes the larger of two neighbours'
    BlockKind.TEXT: (10, 0),
    BlockKind.HEADING: (18, 0),
    BlockKind.RULE: (12, 6),
    BlockKind.MATH: (10, 0),
    BlockKind.CODE_START: (20, 12),
    BlockKind.CODE_END: (0, 12),
}
_SYNTAX = {  # light, dark
    "keyword": ("#8a2fb5", "#cf9df0"),
    "string": ("#1a7337", "#8fd49f"),
    "number": ("#a34a00", "#f0b070"),
    "comment": ("#66707e", "#8f9aaa"),
    "function": ("#1b5cb8", "#82b8f8"),
    "type": ("#0b7268", "#5fd4c4"),
    "removed": ("#bf2a2a", "#ff8580"),
}
_DIRECTIONS = (Qt.LayoutDirection.LeftToRight, Qt.LayoutDirection.RightToLeft)
_ALIGNMENTS = {"right": Qt.AlignmentFlag.AlignRight, "center": Qt.AlignmentFlag.AlignHCenter}


def left_edge(block: Block) -> int:
    return block.indent * INDENT_PX + block.quotes * QUOTE_PX


def block_format(block: Block, mirrored: bool) -> QTextBlockFormat:
    mirrored &= block.kind not in CODE_KINDS
    return _block_format(
        block.kind, left_edge(block), bool(block.marker), bool(block.indent), mirrored
    )


@lru_cache(maxsize=128)
def _block_format(
    kind: BlockKind, edge: int, has_marker: bool, in_list: bool, mirrored: bool
) -> QTextBlockFormat:
    look = QTextBlockFormat()
    above, below = _MARGINS.get(kind, (0, 0))
    look.setTopMargin(4 if in_list and kind is BlockKind.TEXT else above)
    look.setBottomMargin(below)
    padding = CODE_PADDING_PX if kind in CODE_KINDS else 0
    look.setLayoutDirection(_DIRECTIONS[mirrored])
    look.setLeftMargin(0 if mirrored else edge + padding)
    look.setRightMargin(edge if mirrored else _COPY_PX if kind is BlockKind.CODE_START else padding)
    look.setLineHeight(
        3 if padding else 4, QTextBlockFormat.LineHeightTypes.LineDistanceHeight.value
    )
    if has_marker and mirrored:  # Qt misplaces a tab that aligns the end of right-to-left text
        look.setTextIndent(-INDENT_PX)
        look.setTabPositions([QTextOption.Tab(INDENT_PX, QTextOption.TabType.RightTab)])
    elif has_marker:
        look.setTextIndent(-INDENT_PX)
        ends = QTextOption.Tab(INDENT_PX - 7, QTextOption.TabType.RightTab)
        look.setTabPositions([ends, QTextOption.Tab(INDENT_PX, QTextOption.TabType.LeftTab)])
    if kind is BlockKind.MATH:
        look.setAlignment(Qt.AlignmentFlag.AlignHCenter)
    return look


@lru_cache
def cell_text_format(align: str, mirrored: bool) -> QTextBlockFormat:
    look = QTextBlockFormat()
    look.setLayoutDirection(_DIRECTIONS[mirrored])
    look.setAlignment(_ALIGNMENTS.get(align, Qt.AlignmentFlag.AlignLeft))
    return look


def span_format(
    theme: Colours, kind: BlockKind, level: int, style: Style, syntax: str, muted: bool
) -> QTextCharFormat:
    return _span_format(theme, kind, level, style, syntax, muted, px(100))


@lru_cache(maxsize=256)
def _span_format(
    theme: Colours, kind: BlockKind, level: int, style: Style, syntax: str, muted: bool, _size: int
) -> QTextCharFormat:
    look = QTextCharFormat()
    colour = theme.muted if muted or kind is BlockKind.CODE_START else theme.text
    if syntax:
        colour = _SYNTAX[syntax][theme is DARK]
    look.setForeground(QColor(colour))
    if kind in CODE_KINDS or style & (Style.CODE | Style.MATH):
        look.setFontFamilies(code_font().families())
        look.setProperty(QTextFormat.Property.FontPixelSize, px(CODE_PX))
    if style & Style.CODE:
        look.setBackground(QColor(theme.raised))
    sizes = {BlockKind.CODE_START: 12, BlockKind.CODE_END: 4, BlockKind.RULE: 4}
    size = sizes.get(kind) or _HEADING_PX.get(level)
    if size:
        look.setProperty(QTextFormat.Property.FontPixelSize, px(size))
    if style & Style.BOLD or kind in (BlockKind.HEADING, BlockKind.TABLE_HEAD):
        look.setFontWeight(QFont.Weight.DemiBold)
    look.setFontItalic(bool(style & Style.ITALIC))
    look.setFontStrikeOut(bool(style & Style.STRUCK))
    return look


def table_format(block: Block, mirrored: bool, is_first: bool, is_last: bool) -> QTextTableFormat:
    look = QTextTableFormat()
    look.setBorder(0)
    look.setBorderCollapse(True)
    look.setCellSpacing(0)
    look.setCellPadding(CELL_PADDING_PX)
    look.setTopMargin(14 * is_first)
    look.setBottomMargin(14 * is_last)
    look.setLeftMargin(0 if mirrored else left_edge(block))
    return look


@lru_cache
def cell_format(theme: Colours, is_head: bool) -> QTextTableCellFormat:
    look = QTextTableCellFormat()
    look.setBottomBorder(1)
    look.setBottomBorderStyle(QTextFrameFormat.BorderStyle.BorderStyle_Solid)
    look.setBottomBorderBrush(QColor(theme.border))
    if is_head:
        look.setBackground(QColor(theme.raised))
    return look
