"""A profile's settings beside the plan that they lead to, which follows every keystroke."""

from functools import partial

from PySide6.QtCore import QTimer, Signal
from PySide6.QtWidgets import QBoxLayout, QWidget

from fitroom.core.errors import FitroomError
from fitroom.core.options import LaunchOptions
from fitroom.core.plan import prompt_wait_words, range_words, speed_words, verdict_words
from fitroom.launch.shell import write_command
from fitroom.tuning.profiles.book import ProfilePreview, ProfileTarget, preview
from fitroom.ui.kit import terms
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.plan_view import PlanView
from fitroom.ui.kit.theme import WIDE, px
from fitroom.ui.kit.widgets import STRETCH, button, card, column, copy_text, label, row, show_text
from fitroom.ui.tune.context import TuneContext
from fitroom.ui.tune.option_form import OptionForm

_TYPING_MS = 120
_FORM_WIDTH = 480
_PLAN_WIDTH = 300


class Editor(QWidget):
    changed = Signal()

    def __init__(self, context: TuneContext) -> None:
        super().__init__()
        self._context = context
        self._target: ProfileTarget | None = None
        self._argv: tuple[str, ...] = ()
        self.options: LaunchOptions | None = None  # None while a field cannot be read
        self._planning = Job(self, self._show_failure)
        self._pause = QTimer(self, singleShot=True, interval=_TYPING_MS)
        self._pause.timeout.connect(self._plan)
        self.form = OptionForm()
        self._view = PlanView()
        self.form.edited.connect(self._edited)
        self.speed = label(role="heading", tip=terms.SPEED)
        self._details = label(role="muted", wrap=True)
        self._problem = label(role="danger", wrap=True)
        copies = (
            button(text, partial(self._copy, shell), "quiet", "Copy the llama-server command.")
            for shell, text in (("sh", "Copy for shell"), ("powershell", "Copy for PowerShell"))
        )
        plan = card(self._problem, self.speed, self._details, row(*copies, STRETCH), self._view)
        self._plan_card = plan
        self._both = both = row(column(self.form, STRETCH), column(plan, STRETCH), spacing=WIDE)
        both.setStretch(0, 1)
        self.setLayout(both)

    def fit_into(self, width: int) -> None:
        """The plan stands beside the form where there is room, and otherwise below it."""
        beside = width >= px(_FORM_WIDTH + _PLAN_WIDTH)
        ways = QBoxLayout.Direction
        self._both.setDirection(ways.LeftToRight if beside else ways.TopToBottom)
        self._plan_card.setFixedWidth(px(_PLAN_WIDTH) if beside else width)

    def show_options(self, target: ProfileTarget, options: LaunchOptions) -> None:
        self._target = target
        self.options = options
        self.form.show_options(options)
        self._plan()

    def _edited(self) -> None:
        try:
            self.options = self.form.options()
        except ValueError as error:
            self.options = None
            show_text(self._problem, f"⚠ {error}")
        self._pause.start()
        self.changed.emit()

    def _plan(self) -> None:
        if self._target and self.options:
            work = partial(preview, self._target, self.options)
            self._planning.start(work, self._show_preview)

    def _show_preview(self, shown: ProfilePreview) -> None:
        self._problem.setVisible(self.options is None)
        self._argv = shown.argv
        plan = shown.launch.plan
        self.speed.setText(speed_words(plan) or verdict_words(plan))
        about = (speed_words(plan) and verdict_words(plan), range_words(plan))
        lines = (" · ".join(filter(None, about)), prompt_wait_words(plan))
        show_text(self._details, "\n".join(filter(None, lines)))
        self._view.show_plan(plan, shown.launch.machine, shown.argv)
        self.form.show_automatic(shown.automatic_text)

    def _show_failure(self, error: FitroomError) -> None:
        show_text(self._problem, f"⚠ {error.message}")

    def _copy(self, shell: str) -> None:
        copy_text(write_command(self._argv, shell))
        self._context.banner.say("Copied the command.")
