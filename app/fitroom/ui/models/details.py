"""The selected quant in words, with the buttons that act on it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFrame

from fitroom.domain import units
from fitroom.domain.machine import Machine
from fitroom.domain.plan import Verdict
from fitroom.domain.plan_words import prompt_wait_words, range_words, speed_words, verdict_words
from fitroom.ui.kit import terms
from fitroom.ui.kit.plan_view import PlanView
from fitroom.ui.kit.theme import GAP, WIDE
from fitroom.ui.kit.widgets import STRETCH, button, column, label, row, scrolling, show_text

if TYPE_CHECKING:
    from fitroom.workflows.fitting.browse import RowDetails
    from fitroom.workflows.fitting.fit import FitRow

_APPROXIMATE = "≈ Approximate until this file's header has been read."
_DESCRIBED = "Planned for other hardware. Choose “This computer” to run it."


class Details(QFrame):
    def __init__(self, run: Callable[[], object], try_on: Callable[[], object]) -> None:
        super().__init__()
        self.setProperty("role", "card")
        self.setFixedWidth(340)
        self.title = label(role="heading", wrap=True, tip=terms.QUANT)
        self._why = label(role="good", wrap=True)
        self._speed = label(role="title", tip=terms.SPEED)
        self._range = label(role="muted")
        self._facts = label(wrap=True)
        self._advice = label(role="warning", wrap=True)
        self._small_print = label(role="caption", wrap=True)
        self._plan = PlanView()
        self.run = button("Run", run, "primary")
        self.try_on = button("Try on", try_on, tip=terms.TRY_ON)
        speed = row(self._speed, self._range, STRETCH)
        speed.setAlignment(self._range, Qt.AlignmentFlag.AlignBottom)
        words = (self.title, self._why, speed, self._facts, self._small_print, self._advice)
        content = scrolling(column(*words, self._plan, STRETCH, margin=WIDE))
        content.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        buttons = row(self.try_on, self.run)
        buttons.setStretch(1, 1)
        buttons.setContentsMargins(WIDE, GAP, WIDE, WIDE)
        self.setLayout(column(content, buttons, spacing=0))

    def show_row(
        self, fit: "FitRow", details: "RowDetails | None", machine: Machine, why: str, real: bool
    ) -> None:
        plan, model = fit.plan, fit.model
        self.title.setText(f"{model.quant} · {units.file_size(model.size_bytes)}")
        show_text(self._why, why)
        show_text(self._speed, speed_words(plan) if plan else "")
        show_text(self._range, range_words(plan) if plan else "")
        self._facts.setText("\n".join(filter(None, self._sentences(fit, details))))
        advice = details.advice if details else ()
        show_text(self._advice, "\n\n".join(f"⚠ {line}" for line in advice))
        small_print = [_APPROXIMATE * bool(plan and plan.approximate), _DESCRIBED * (not real)]
        show_text(self._small_print, " ".join(filter(None, small_print)))
        self._plan.setVisible(plan is not None)
        if plan:
            self._plan.show_plan(plan, machine, details.argv if details else ())
        for action in (self.run, self.try_on):
            action.setEnabled(real and plan is not None and plan.verdict is not Verdict.NO)

    def _sentences(self, fit: "FitRow", details: "RowDetails | None") -> list[str]:
        if fit.plan is None:
            return [fit.problem]
        sentences = [f"{verdict_words(fit.plan)}.", prompt_wait_words(fit.plan)]
        if details and details.longest_context:
            sentences.append(f"Up to {units.tokens(details.longest_context)} of context fits.")
        if fit.quality:
            bits = f"{fit.quality.bits_per_weight:.1f} bits a weight"
            drift = (
                f"; published KL divergence {fit.model.kl_mean:.3f}" if fit.model.kl_mean else ""
            )
            sentences.append(f"{bits}{drift}.")
        return sentences
