"""The duel that a running server offers: it ends with the faster plan serving."""

import math
from dataclasses import replace

from fitroom.core.task import Answer, Choice, Question, Task
from fitroom.launch.pool import Pool
from fitroom.service.speed_check import SpeedNotice


def duel_length(notice: SpeedNotice) -> str:
    return f"{math.ceil((notice.duel_s or 0) / 60)} min"


def offer_words(notice: SpeedNotice) -> str:
    return f"{notice.text} Timing both plans takes about {duel_length(notice)}."


def offer_duel(pool: Pool, notice: SpeedNotice, task: Task) -> None:
    from fitroom.tuning.tune import tune  # the window imports this module as it opens

    text = f"{offer_words(notice)} Meanwhile, chats and connected programs wait."
    task.ask(Question(notice.code, text, (Choice("duel", "Compare them now"),)))
    request = pool.started
    if request is None:
        return

    def ask(question: Question) -> Answer:
        is_agreed = question.code == "server_running" and len(question.choices) == 1
        return Answer(question.choices[0].key) if is_agreed else task.ask(question)

    tuned = tune(pool, request, replace(task, ask=ask, tell=lambda text: None), duel=True)
    task.tell(" ".join(tuned.words))
    if tuned.profile and not tuned.was_cancelled:
        pool.run(replace(request, profile=tuned.profile.name), task)
