"""The speed check's notice, as a link in the status strip, where it covers nothing."""

from functools import partial

from PySide6.QtWidgets import QPushButton

from fitroom.service.speed_check import SpeedNotice
from fitroom.tuning.duel import duel_length, offer_duel, offer_words
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import tooltip
from fitroom.ui.shell import Shell

_TITLES = {
    "cache_slower": "The expert cache is slower",
    "cache_off": "Expert cache turned off",
    "duel_offered": "Find the faster plan ({})",
}


def show_speed_notices(link: QPushButton, shell: Shell) -> None:
    feed = shell.runtime.speed_check.notice

    def show(notice: SpeedNotice | None) -> None:
        link.setVisible(notice is not None)
        if notice:
            link.setText(_TITLES[notice.code].format(duel_length(notice)))
            link.setToolTip(tooltip(offer_words(notice) if notice.duel_s else notice.text))

    def open_notice() -> None:
        notice = feed.value
        if notice and not shell.launching:
            feed.publish(None)
            if notice.duel_s:
                shell.launch(partial(offer_duel, shell.runtime.pool, notice))
            else:
                shell.show_notice(notice.text)

    link.clicked.connect(open_notice)
    watch(feed, link, show)
