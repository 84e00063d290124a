"""Says that the store cannot be used, or was damaged, and offers its backup."""

import time

from fitroom.chat.answers import Answers
from fitroom.chat.chats import StoreNews
from fitroom.ui.kit.notices import Banner


class StoreNotice(Banner):
    def __init__(self, answers: Answers) -> None:
        super().__init__()
        self._answers = answers

    def show_news(self, news: StoreNews) -> None:
        damaged = news.damaged
        afresh = {"Start with no chats": self._answers.controller.start_afresh}
        if damaged is None:
            self.hide()
            if news.failure:
                self.fail(news.failure)
            return
        text = f"The file that holds your chats was damaged. It is kept in {damaged.folder}."
        if news.failure:
            text = f"{news.failure.message}\n{text}"
        if damaged.backup_time is None:
            self.say(f"{text} There is no usable backup of it.", afresh, "danger")
        else:
            when = time.strftime("%d %b %Y, %H:%M", time.localtime(damaged.backup_time))
            actions = {"Restore the backup": self._answers.restore_backup, **afresh}
            self.say(f"{text} There is a backup from {when}.", actions, "warning")
