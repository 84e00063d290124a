"""What stands in the way of an answer, with the buttons that clear it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from PySide6.QtWidgets import QWidget

from fitroom.chat.conversation import Conversation, Role
from fitroom.chat.refusals import ContextFull
from fitroom.chat.seat import Seat
from fitroom.chat.wording import counted
from fitroom.domain import units
from fitroom.domain.errors import FitroomError
from fitroom.domain.task import Task
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import Actions, Banner, ProgressPanel
from fitroom.ui.kit.widgets import column
from fitroom.ui.shell import Shell
from fitroom.workflows.chatting import chat_model
from fitroom.workflows.chatting.answers import Problem
from fitroom.workflows.chatting.chat_files import Refusal, Source, attach
from fitroom.workflows.chatting.chat_model import Restart

Then = Callable[[], object]


class Advice(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._shell, self._runtime, self._answers = shell, shell.runtime, shell.runtime.answers
        self._banner, self._refused = Banner(dismissible=False), Banner()
        self._looking = Job(self, self._banner.fail)  # works out an offer
        self._launch = Job(self, self._launch_failed)
        self._reading = Job(self, self._refused.fail)
        self._launch.told.connect(shell.show_notice)
        self._launch.progressed.connect(self._launch_progressed)
        panels = [ProgressPanel(job.cancel) for job in (self._launch, self._reading)]
        for job, progress in zip((self._launch, self._reading), panels, strict=True):
            job.progressed.connect(progress.show_progress)
        self.setLayout(column(self._refused, self._banner, *panels))
        self._state: tuple[Conversation, Seat | None, bool, bool] = (
            Conversation(),
            None,
            False,
            False,
        )
        self._topic: object = None
        self._started_for: dict[int, Problem] = {}
        self._launch_failure: FitroomError | None = None
        self._unread: list[Source] = []

    def attach(self, sources: Sequence[Source]) -> None:
        self._refused.hide()
        self._unread = [*self._unread, *sources] if self._reading.busy else list(sources)
        self._reading.start(partial(attach, self._runtime, self._unread), self._show_refusals)

    def start_model_for(self, problems: Mapping[int, Problem]) -> None:
        """A message sent with no model running starts the last one, once."""
        waiting = {key: each for key, each in problems.items() if each.error.code == "not_running"}
        if any(self._started_for.get(key) is not each for key, each in waiting.items()):
            self._started_for = waiting
            if not self._launch.busy:
                self._start(
                    partial(chat_model.start_last_model, self._runtime), self._retry_waiting
                )

    def show_state(self, chat: Conversation, seat: Seat | None, busy: bool, looping: bool) -> None:
        if chat.id != self._state[0].id:
            self._refused.hide()
        self._state = (chat, seat, busy, looping)
        problem = self._answers.problems.value.get(chat.id)
        blind = seat is not None and not seat.sees and seat.could_see
        needs_vision = blind and any(file.is_image for file in chat.draft_attachments)
        unanswered = chat.last if chat.last and chat.last.role is Role.USER else None
        topic = (chat.id, seat, busy, looping, problem, needs_vision, unanswered, self._launch.busy)
        if topic == self._topic:
            return
        self._topic = topic
        if self._looking.busy:  # replace it, so that its offer is not shown
            self._looking.start(lambda task: None)
        self._banner.hide()
        if looping:
            stop = {"Stop it": partial(self._answers.stop, chat.id)}
            self._banner.say("The answer seems to be repeating itself.", stop, "warning")
        elif busy or self._launch.busy:
            return
        elif problem is not None:
            self._show_problem(chat.id, problem, seat)
        elif needs_vision:
            self._offer_vision(lambda: None)
        elif unanswered is not None:
            answer = partial(self._answers.answer, unanswered.id)
            self._banner.say("This message has no answer yet.", {"Answer it": answer})

    def _show_problem(self, chat_id: int, problem: Problem, seat: Seat | None) -> None:
        error, retry = problem.error, partial(self._answers.retry, chat_id)
        choose = {"Choose a model": partial(self._shell.show_page, "models")}
        if isinstance(error, ContextFull):
            needed = error.prompt_tokens or 0
            self._longer_context(needed, partial(self._offer_room, chat_id, problem))
        elif error.code == "needs_vision" and seat and not seat.sees and seat.could_see:
            self._offer_vision(retry)
        elif error.code not in ("not_running", "stopped", "needs_vision"):
            self._banner.fail(error, {"Try again": retry})
        elif seat is not None:
            self._banner.say("This message has no answer yet.", {"Answer it": retry})
        elif self._launch_failure is None:
            self._banner.say("No model is running.", {"Start the last one": retry, **choose})
        elif self._launch_failure.code == "no_model":
            self._banner.say(self._launch_failure.message, choose)
        else:
            self._banner.fail(self._launch_failure, {"Try again": retry, **choose})

    def _longer_context(self, needed_tokens: int, show: Callable[[Restart | None], object]) -> None:
        self._looking.start(partial(chat_model.longer_context, self._runtime, needed_tokens), show)

    def _offer_room(self, chat_id: int, problem: Problem, offer: Restart | None) -> None:
        retry = partial(self._answers.retry, chat_id)
        words, actions = self._longer(offer, retry)
        text = f"{problem.error.message} {words}".strip()
        if problem.leave_out:
            leave = f"Leave out the oldest {counted(problem.leave_out, 'message')}"
            actions = {**actions, leave: partial(retry, leave_out=True)}
        elif offer is None:
            text += " Edit the message to shorten it, or start a new chat."
            actions = {"Try again": retry}
        self._banner.say(text, actions, "warning")

    def _longer(self, offer: Restart | None, then: Then) -> tuple[str, Actions]:
        if offer is None:
            seat = self._state[1]
            return "No longer context fits this model and computer." * bool(
                seat and seat.resizable
            ), {}
        size = units.tokens(offer.plan.context)
        action = {f"Restart with {size}": partial(self._restart, offer, then)}
        return f"A context of {size} fits, for {offer.cost}.", action

    def _offer_vision(self, then: Then) -> None:
        def show(offer: Restart | None) -> None:
            text = "To see images, this model needs its projector: the part that reads them."
            if offer is None:
                self._banner.say(f"{text} There is no room for it in memory.", tone="warning")
            else:
                action = {"Load it and restart": partial(self._restart, offer, then)}
                self._banner.say(f"{text} That costs {offer.cost}.", action)

        self._looking.start(partial(chat_model.with_vision, self._runtime), show)

    def _show_refusals(self, refusals: list[Refusal]) -> None:
        if not refusals:
            return
        text = "\n".join(refusal.error.message for refusal in refusals[:5])
        self._refused.say(text, tone="warning")
        too_long = [refusal for refusal in refusals if refusal.needed_tokens]

        def show(offer: Restart | None) -> None:
            words, actions = self._longer(offer, lambda: self.attach([r.source for r in too_long]))
            if not self._refused.isHidden():
                self._refused.say(f"{text} {words}", actions, "warning")

        if too_long:
            needed = max(refusal.needed_tokens or 0 for refusal in too_long)
            self._reading.start(partial(chat_model.longer_context, self._runtime, needed), show)
            self._unread = []

    def _restart(self, offer: Restart, then: Then) -> None:
        self._refused.hide()
        self._start(partial(chat_model.restart, self._runtime, offer), then)

    def _start(self, work: Callable[[Task], None], then: Then) -> None:
        self._launch_failure = None
        self._launch.start(work, lambda _: then())
        self.show_state(*self._state)

    def _retry_waiting(self) -> None:
        for chat_id in self._started_for:
            self._answers.retry(chat_id)

    def _launch_progressed(self, progress: object) -> None:
        if progress is None:
            self.show_state(*self._state)

    def _launch_failed(self, error: FitroomError) -> None:
        self._launch_failure, self._topic = error, None
        problem = self._answers.problems.value.get(self._state[0].id)
        if problem is None or problem.error.code != "not_running":
            self._shell.show_error(error)
        self.show_state(*self._state)
