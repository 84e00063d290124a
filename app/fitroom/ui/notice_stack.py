"""Where notices appear: over the foot of the page, so that they move none of its controls."""

from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtWidgets import QBoxLayout, QGridLayout, QSizePolicy, QWidget

from fitroom.ui.kit.notices import Banner, ProgressPanel
from fitroom.ui.kit.theme import MARGIN, WIDE
from fitroom.ui.kit.widgets import column, panel


class NoticeStack(QObject):
    """Progress lasts too long to cover anything, so it takes room of its own below the page."""

    def __init__(self, pages: QWidget, progress: ProgressPanel) -> None:
        super().__init__(pages)
        self._progress, self._banners = progress, column(spacing=0)
        self._stack = panel(self._banners)
        self._stack.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Maximum)
        self._holders: dict[QObject, QBoxLayout] = {}
        self._over, self._below = column(), column()
        for place in (self._over, self._below):
            place.setContentsMargins(MARGIN, 0, MARGIN, 0)
        self.layout = QGridLayout()
        self.layout.setContentsMargins(0, 0, 0, WIDE)
        self.layout.setVerticalSpacing(WIDE)
        self.layout.addWidget(pages, 0, 0)
        self.layout.addLayout(self._over, 0, 0, Qt.AlignmentFlag.AlignBottom)
        self.layout.addLayout(self._below, 1, 0)
        self.layout.setRowStretch(0, 1)
        self._over.addWidget(self._stack)
        self._below.addWidget(progress)

    def add(self, banner: Banner, owner: QWidget | None = None) -> None:
        """With an owner, such as a page or a tab, it is seen only while that is."""
        banner.setProperty("stacked", True)
        if owner and owner not in self._holders:
            self._holders[owner] = column(spacing=0)
            self._banners.insertWidget(0, holder := panel(self._holders[owner]))
            holder.setVisible(owner.isVisible())
            owner.installEventFilter(self)
        (self._holders[owner] if owner else self._banners).addWidget(banner)

    def move_into(self, room: QBoxLayout | None) -> None:
        """A page whose foot must stay uncovered gives room elsewhere. None is the usual place."""
        for widget, usual in ((self._stack, self._over), (self._progress, self._below)):
            place = usual if room is None else room
            if place.indexOf(widget) < 0:
                was_shown = not widget.isHidden() or widget is self._stack
                place.addWidget(widget)
                widget.setVisible(was_shown)
        self._stack.raise_()

    def eventFilter(self, owner: QObject, event: QEvent) -> bool:
        is_change = event.type() in (QEvent.Type.Show, QEvent.Type.Hide)
        if is_change and (holder := self._holders[owner].parentWidget()):
            holder.setVisible(event.type() == QEvent.Type.Show)
        return False
