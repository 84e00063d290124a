"""What a page shows in place of its content while it has none."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from fitroom.ui.kit.icons import picture
from fitroom.ui.kit.theme import GAP, WIDE
from fitroom.ui.kit.widgets import STRETCH, column, label, panel, row

_TEXT_WIDTH = 460  # about seventy characters to a line


class EmptyState(QWidget):
    """An icon, a title, a sentence and the buttons that lead on, in the middle of its room."""

    def __init__(self, icon: str, title: str, text: str, *buttons: QWidget) -> None:
        super().__init__()
        self.title = label(title, "heading", wrap=True)
        self.text = label(text, "muted", wrap=True)
        parts = (picture(icon, 40), self.title, self.text)
        for part in parts:
            part.setAlignment(Qt.AlignmentFlag.AlignCenter)
        actions = row(STRETCH, *buttons, STRETCH)
        actions.setContentsMargins(0, GAP, 0, 0)
        middle = panel(column(STRETCH, *parts, actions, STRETCH))
        middle.setMaximumWidth(_TEXT_WIDTH)
        layout = row(STRETCH, middle, STRETCH, margin=WIDE)
        layout.setStretchFactor(middle, 100)
        self.setLayout(layout)
