"""Paces the painting of an answer, so that the window takes little from the engine."""

import time
from collections.abc import Callable

from PySide6.QtCore import QCoreApplication, QEvent, QObject, QTimer, Signal
from PySide6.QtWidgets import QWidget

from fitroom.chat.answering import Live
from fitroom.core.feed import Feed
from fitroom.ui.kit.collector import keep_collections_short

_FASTEST_MS = 33
_SLOWEST_MS = 200
# The share of one core that painting may take. An engine on every core waits at each layer for
# its slowest thread, so there it loses all the time that is taken from any one of them.
_SHARE = {"spare core": 0.2, "no spare core": 0.012}


class Frames(QObject):
    """Reads the answer's feed once a frame: a token by itself costs the window nothing."""

    painted = Signal(int)  # the answer's tokens that are now on the screen

    def __init__(self, owner: QWidget, show: Callable[[Live], bool]) -> None:
        super().__init__(owner)
        self.sharing_processor = False
        self._owner = owner
        self._show = show
        self._feed: Feed[Live] | None = None
        self._shown: Live | None = None
        self._cost_s = 0.0
        self._timer = QTimer(self, singleShot=True)
        self._timer.timeout.connect(self._frame)

    def follow(self, feed: Feed[Live] | None) -> None:
        if feed is not self._feed:
            self._feed = feed
            self._shown = None
            self._cost_s = 0.0
            keep_collections_short(self, feed is not None)
            if feed:
                self._timer.start(0)
            else:
                self._timer.stop()

    def paint_now(self, tokens: int) -> None:
        for kind in (QEvent.Type.LayoutRequest, QEvent.Type.UpdateRequest):
            QCoreApplication.sendPostedEvents(None, kind)
        self.painted.emit(tokens)

    def _frame(self) -> None:
        if self._feed is None:
            return
        live = self._feed.value
        window = self._owner.window()
        if not self._owner.isVisible() or window.isMinimized():
            self._timer.start(2 * _SLOWEST_MS)
            return
        if live is not self._shown:
            began = time.perf_counter()
            if self._show(live):
                self._shown = live
                stats = live.message.stats
                self.paint_now(stats.timings.tokens if stats else 0)
            self._cost_s += (time.perf_counter() - began - self._cost_s) / 8
        share = _SHARE["no spare core" if self.sharing_processor else "spare core"]
        self._timer.start(min(max(round(self._cost_s * 1000 / share), _FASTEST_MS), _SLOWEST_MS))
