"""Where notices and progress appear: at the foot of the page, the window's and the page's alike.

What can be dismissed floats over the page, and so moves none of its controls. What cannot must
cover nothing, so it takes room below the page.
"""

from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtWidgets import QBoxLayout, QFrame, QGridLayout, QSizePolicy, QWidget

from fitroom.ui.kit.theme import MARGIN, WIDE
from fitroom.ui.kit.widgets import column, panel


class NoticeStack(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self._column = column(spacing=0)
        self._holders: dict[QObject, QBoxLayout] = {}
        self.setLayout(self._column)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Maximum)

    def add(self, notice: QFrame, owner: QWidget | None = None) -> None:
        """With an owner, such as a page or a tab, it is seen only while that is."""
        notice.setProperty("stacked", True)
        if owner and owner not in self._holders:
            self._holders[owner] = column(spacing=0)
            self._column.insertWidget(0, holder := panel(self._holders[owner]))
            holder.setVisible(owner.isVisible())
            owner.installEventFilter(self)
        (self._holders[owner] if owner else self._column).addWidget(notice)

    def eventFilter(self, owner: QObject, event: QEvent) -> bool:
        is_change = event.type() in (QEvent.Type.Show, QEvent.Type.Hide)
        if is_change and (holder := self._holders[owner].parentWidget()):
            holder.setVisible(event.type() == QEvent.Type.Show)
        return False


class PagesWithNotices(QGridLayout):
    def __init__(self, pages: QWidget) -> None:
        super().__init__()
        self.floating = NoticeStack()
        self.below = NoticeStack()
        self._places = {stack: column(stack) for stack in (self.floating, self.below)}
        for place in self._places.values():
            place.setContentsMargins(MARGIN, 0, MARGIN, 0)
        self.setContentsMargins(0, 0, 0, WIDE)
        self.setSpacing(0)
        self.addWidget(pages, 0, 0)
        self.addLayout(self._places[self.floating], 0, 0, Qt.AlignmentFlag.AlignBottom)
        self.addLayout(self._places[self.below], 1, 0)
        self.setRowStretch(0, 1)

    def move_notices(self, room: QBoxLayout | None) -> None:
        """A page whose foot must stay as it is gives room elsewhere. None is the usual place."""
        for stack, usual in self._places.items():
            place = usual if room is None else room
            if place.indexOf(stack) < 0:
                place.addWidget(stack)
                stack.show()
        self.floating.raise_()
