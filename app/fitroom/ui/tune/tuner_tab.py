"""One button that finds the fastest settings, with its trials as they come."""

from typing import TYPE_CHECKING

from PySide6.QtWidgets import QWidget

from fitroom.core.feed import Feed
from fitroom.core.options import Aim, GivenOptions, LaunchOptions, chosen
from fitroom.core.task import Task
from fitroom.launch.request import Request
from fitroom.ui.kit import terms
from fitroom.ui.kit.charts import BarChart, Datum
from fitroom.ui.kit.theme import SMALL, WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import (
    STRETCH,
    button,
    card,
    column,
    label,
    panel,
    row,
    scrolling,
    show_text,
)
from fitroom.ui.tune.context import TuneContext
from fitroom.ui.tune.inputs import Picker, number

if TYPE_CHECKING:
    from fitroom.tuning.profiles.book import ListedProfile
    from fitroom.tuning.tune import Tuned
    from fitroom.tuning.tune_trials import Trial

_ABOUT = (
    "The fastest settings differ from one computer to the next, so Fitroom tries several: "
    "MTP, n-grams, the expert cache and other engine builds. Close other busy programs first."
)
_STEPS = {
    "1. Try": "Settings that fit are loaded and timed, the most promising first. The quant and "
    "the context never change.",
    "2. Check": "The fastest settings are timed against your current ones. They must win "
    "clearly, and also read a long prompt without failing.",
    "3. Keep": "The winner becomes this model's default on this computer, as a profile that you "
    "can edit. If nothing is faster, nothing changes.",
}
_AIMS = (("Chat: fast answers", Aim.CHAT.value), ("Agents: long prompts", Aim.AGENT.value))
_SCORES = {
    Aim.CHAT: "Tokens written a second",
    Aim.AGENT: "Tokens a second over an agent's turn: 4,096 read and 256 written",
}


def _step(title: str, text: str) -> QWidget:
    words = label(text, "muted", wrap=True, tip=terms.explain(text))
    return card(label(title, "strong"), words, STRETCH)


class TunerTab(QWidget):
    def __init__(self, context: TuneContext) -> None:
        super().__init__()
        self._context = context
        self._ref = ""
        self._engine: str | None = None
        self._given: GivenOptions = {}  # what was asked for, where no profile has kept it
        self._kept: Trial | None = None  # once tuning ends; until then the fastest stands out
        self._trials: Feed[tuple[Trial, ...]] = Feed(())
        self.aim = Picker("Aim", _AIMS)
        self.minutes = number("Time budget", 5, 1, 240, " min")
        self.start = button("Find the fastest settings", self._tune, "primary")
        controls = row(label("For"), self.aim, label("within"), self.minutes, STRETCH, self.start)
        self._headline = label(role="heading", wrap=True)
        self._words = label(wrap=True)
        run = button("Run with these settings", lambda: context.shell.run(self._ref, self._given))
        outcome = row(column(self._headline, self._words, spacing=SMALL), run, spacing=WIDE)
        outcome.setStretch(0, 1)
        self._outcome = card(outcome)
        self.chart = BarChart("Trials")
        self._score = label(role="muted")
        self._failures = label(role="warning", wrap=True)
        title = row(label("Trials", "strong"), self._score, STRETCH)
        self._charted = card(title, self.chart, self._failures)
        about = card(label(_ABOUT, wrap=True, tip=terms.explain(_ABOUT)), controls)
        self._steps = panel(row(*(_step(*step) for step in _STEPS.items())))
        parts = (about, self._outcome, self._charted, self._steps, STRETCH)
        self.setLayout(column(scrolling(column(*parts))))
        self._outcome.hide()
        watch(self._trials, self, self._show_trials)

    def show_model(self, ref: str, engine: str | None) -> None:
        self._ref = ref
        self._engine = engine
        self._kept = None
        self._given = {}
        self._outcome.hide()
        self._trials.publish(())

    def show_profiles(self, profiles: "list[ListedProfile]") -> None:
        """An earlier tuning's result, while there is no newer one on the page."""
        if self._trials.value:
            return
        tuned = [o for o in profiles if o.profile.tuned and o.profile.is_default]
        for listed in tuned:
            stale = f"\n⚠ Tune again: {'; '.join(listed.stale)}." if listed.stale else ""
            self._headline.setText(f"This model runs with “{listed.profile.name}”")
            self._words.setText(listed.profile.note + stale)
        self._outcome.setVisible(bool(tuned))

    def _tune(self) -> None:
        runtime = self._context.shell.runtime
        ref = self._ref
        minutes = self.minutes.value()
        given = {"aim": Aim(self.aim.currentData()), **chosen(LaunchOptions(engine=self._engine))}

        def add(trial: "Trial") -> None:
            self._trials.publish((*self._trials.value, trial))

        def work(task: Task) -> "Tuned":
            from fitroom.tuning.tune import tune

            return tune(runtime.client, Request(ref, given), task, minutes, add)

        self.show_model(ref, self._engine)
        self._given = given
        self._context.measure(work, self._show_outcome)

    def _show_outcome(self, tuned: "Tuned") -> None:
        self._headline.setText(tuned.words[0])
        self._words.setText("\n".join(tuned.words[1:]))
        self._outcome.show()
        self._kept = next(trial for trial in tuned.trials if trial.launch is tuned.launch)
        self._show_trials(tuned.trials)

    def _show_trials(self, trials: tuple["Trial", ...]) -> None:
        self._charted.setVisible(bool(trials))
        self._steps.setVisible(not trials)
        if not trials:
            return
        best = self._kept or max(trials, key=lambda trial: trial.timed.score if trial.timed else 0)
        first = trials[0].timed
        data = []
        for place, trial in enumerate(trials, 1):
            score = trial.timed.score if trial.timed else None
            remark = f"{score / first.score - 1:+.0%}" if score and first and place > 1 else ""
            data.append(
                Datum(
                    f"{place}. {trial.title}",
                    score,
                    remark=remark if score else "✕ failed",
                    is_faint=trial.load.point != best.load.point,
                )
            )
        self.chart.show_data(data, lambda score: f"{score:.1f} tok/s")
        self._score.setText(_SCORES[best.launch.options.aim])
        failures = (f"⚠ {n}. {t.failure}" for n, t in enumerate(trials, 1) if t.failure)
        show_text(self._failures, "\n".join(failures))
