"""The speed check's notice, as a link in the status strip, where it covers nothing."""

from functools import partial

from PySide6.QtWidgets import QPushButton

from fitroom.core.server import SpeedNotice
from fitroom.service.protocol import LoadedModel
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
    client = shell.runtime.client
    seen: set[tuple[str, SpeedNotice]] = set()

    def unseen() -> tuple[LoadedModel, SpeedNotice] | None:
        for model in client.status.value.loaded:
            notice = model.figures.speed_notice
            if notice and (model.key, notice) not in seen:
                return model, notice
        return None

    def show(_: object = None) -> None:
        found = unseen()
        link.setVisible(found is not None)
        if found:
            model, notice = found
            link.setText(_TITLES[notice.code].format(duel_length(notice)))
            text = offer_words(notice) if notice.duel_s else notice.text
            link.setToolTip(tooltip(text if model.is_current else f"{model.id}: {text}"))

    def open_notice() -> None:
        found = unseen()
        if found and not shell.launching:
            model, notice = found
            seen.add((model.key, notice))
            show()
            if notice.duel_s:
                shell.launch(partial(offer_duel, client, model, notice))
            else:
                shell.show_notice(notice.text)

    link.clicked.connect(open_notice)
    watch(client.status, link, show)
