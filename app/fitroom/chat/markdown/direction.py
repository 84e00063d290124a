"""Decides whether text reads from right to left.

The first letter alone is a poor guide, because text often starts with a name.
"""

import re

from fitroom.chat.markdown.blocks import CODE_KINDS, Block, BlockKind, Style

_RIGHT_TO_LEFT = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"
_RIGHT_WORD = re.compile(f"[{_RIGHT_TO_LEFT}]+")
_OTHER_WORD = re.compile(f"[^\\W\\d_{_RIGHT_TO_LEFT}]+")
_FEW_WORDS = 4


def is_right_to_left(text: str) -> bool:
    """Return whether most words read from right to left.

    They count three times if the text starts with one of them.
    """
    if text.isascii():
        return False
    words = len(_RIGHT_WORD.findall(text))
    if not words:
        return False
    first = re.search(r"[^\W\d_]", text)
    leads = first is not None and bool(_RIGHT_WORD.match(first.group()))
    return words * (3 if leads else 1) >= len(_OTHER_WORD.findall(text))


def isolated(text: str) -> str:
    """Wrap a title in Unicode isolates, so that the window's direction cannot reorder it."""
    if text.isascii() or not _RIGHT_WORD.search(text):
        return text
    return f"\u2067{text}\u2069" if is_right_to_left(text) else f"\u2066{text}\u2069"


def block_direction(block: Block, after_right_to_left: bool) -> bool:
    """Return whether a block reads from right to left.

    A table's rows follow its head, and a short list item such as “Python” follows the text before
    it.
    """
    if block.kind is BlockKind.TABLE_ROW or block.kind in (*CODE_KINDS, BlockKind.RULE):
        return after_right_to_left
    spans = (*block.spans, *(span for cell in block.cells for span in cell.spans))
    text = " ".join(span.text for span in spans if not span.style & (Style.CODE | Style.MATH))
    if after_right_to_left and (_RIGHT_WORD.search(text) or _follows(block, text)):
        return len(_OTHER_WORD.findall(text)) <= _FEW_WORDS + 3 * len(_RIGHT_WORD.findall(text))
    return is_right_to_left(text)


def _follows(block: Block, text: str) -> bool:
    return bool(block.indent or block.cells) or not _OTHER_WORD.search(text)
