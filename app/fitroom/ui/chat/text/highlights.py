"""Marks the hits of a search in a message's text."""

import re

from PySide6.QtCore import QRect
from PySide6.QtGui import QColor, QTextCursor
from PySide6.QtWidgets import QTextEdit

from fitroom.chat.finding import folded

_HIT = QColor("#fbe7a1")
_CURRENT = QColor("#ffab40")
_ON_HIT = QColor("#1b1f27")
_MOST_MARKS = 400  # around the current hit: painting looks at every one


def highlight(
    view: QTextEdit, pattern: re.Pattern[str] | None, current: int | None
) -> QRect | None:
    """Return where the current hit is."""
    hits = list(pattern.finditer(folded(view.toPlainText()))) if pattern else []
    current = None if current is None else min(current, len(hits) - 1)
    first = max((current or 0) - _MOST_MARKS // 2, 0)
    marks = []
    place = None
    for number, hit in enumerate(hits[first : first + _MOST_MARKS], first):
        cursor = QTextCursor(view.document())
        cursor.setPosition(hit.start())
        cursor.setPosition(hit.end(), QTextCursor.MoveMode.KeepAnchor)
        mark = QTextEdit.ExtraSelection()
        mark.cursor = cursor
        mark.format.setBackground(_CURRENT if number == current else _HIT)
        mark.format.setForeground(_ON_HIT)
        marks.append(mark)
        place = view.cursorRect(cursor) if number == current else place
    view.setExtraSelections(marks)
    return place
