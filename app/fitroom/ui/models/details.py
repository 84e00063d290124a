"""The selected quant in words, with the buttons that act on it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QFrame

from fitroom.core import units
from fitroom.core.machine import Machine
from fitroom.core.plan import Verdict, prompt_wait_words, range_words, speed_words, verdict_words
from fitroom.ui.kit import terms
from fitroom.ui.kit.pairs import Pair, Pairs
from fitroom.ui.kit.plan_view import PlanView
from fitroom.ui.kit.theme import SMALL, WIDE
from fitroom.ui.kit.widgets import (
    STRETCH,
    button,
    column,
    label,
    row,
    rule,
    scrolling,
    show_text,
)

if TYPE_CHECKING:
    from fitroom.fitting.browse import RowDetails
    from fitroom.fitting.fit import FitRow

_APPROXIMATE = "≈ Approximate until this file's header is read."
_DESCRIBED = "Planned for other hardware. Choose “This computer” to run it."


class QuantDetails(QFrame):
    run_asked = Signal(str)  # each carries the model's ref
    try_on_asked = Signal(str)
    download_asked = Signal(str)
    update_asked = Signal()
    measured_asked = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setProperty("role", "card")
        self._ref = ""
        self.title = label(role="heading", wrap=True, tip=terms.QUANT)
        self._kind = label(role="caption", wrap=True, tip=terms.QUANT)
        self._why = label(role="good", wrap=True)
        self._speed = label(role="title", tip=terms.SPEED)
        self._range = label("", "muted", True)
        self._wait = label(role="muted", wrap=True)
        self._facts = Pairs(WIDE)
        self._advice = label(role="warning", wrap=True)
        self._update = button("Update the engine", self.update_asked.emit)
        self._small_print = label(role="caption", wrap=True, tip=terms.GGUF)
        self._plan = PlanView()
        self.run = button("Run", lambda: self.run_asked.emit(self._ref), "primary")
        self.try_on = button("Try on", lambda: self.try_on_asked.emit(self._ref), tip=terms.TRY_ON)
        self._download = button(
            "Download", lambda: self.download_asked.emit(self._ref), tip="Queue it, to run later."
        )
        self._lay_out()

    def _lay_out(self) -> None:
        speed = row(self._speed, self._range)
        speed.setStretch(1, 1)
        self._range.setAlignment(Qt.AlignmentFlag.AlignBottom)
        self._range.setContentsMargins(0, 0, 0, 2)  # onto the figure's baseline
        measured = button("Measured speeds…", self.measured_asked.emit, "fold")
        content = scrolling(
            column(
                column(self.title, self._kind, self._why, spacing=SMALL),
                column(speed, self._wait, row(measured, STRETCH), spacing=0),
                column(self._facts, self._small_print, self._advice, self._update),
                *(self._plan, STRETCH),
                spacing=WIDE,
                margin=WIDE,
            )
        )
        content.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        buttons = row(self.run, self.try_on, self._download, margin=WIDE)
        buttons.setStretch(0, 1)
        self.setLayout(column(buttons, rule(), content, spacing=0))

    def show_row(
        self, fit: "FitRow", details: "RowDetails | None", machine: Machine, why: str, real: bool
    ) -> None:
        plan = fit.plan
        model = fit.model
        quality = fit.quality
        self._ref = model.ref
        self.title.setText(f"{model.quant} · {units.file_size(model.size_bytes)}")
        bits = quality.bits_per_weight if quality else None
        show_text(self._kind, f"Compressed to {bits:.1f} bits for each weight" if bits else "")
        show_text(self._why, why.replace(". ", ".\n"))
        show_text(self._speed, speed_words(plan) if plan else "")
        show_text(self._range, range_words(plan) if plan else "")
        show_text(self._wait, prompt_wait_words(plan) if plan else fit.problem)
        self._facts.show_pairs(_facts(fit, details))
        advice = details.advice if details else ()
        show_text(self._advice, "\n\n".join(f"⚠ {line}" for line in advice))
        self._update.setVisible(real and details is not None and details.needs_update)
        small_print = [_APPROXIMATE * bool(plan and plan.approximate), _DESCRIBED * (not real)]
        show_text(self._small_print, " ".join(filter(None, small_print)))
        self._plan.setVisible(plan is not None)
        if plan:
            self._plan.show_plan(plan, machine, details.argv if details else ())
        for action in (self.run, self.try_on):
            action.setEnabled(real and plan is not None and plan.verdict is not Verdict.NO)
        self._download.setVisible(model.path is None)


def _facts(fit: "FitRow", details: "RowDetails | None") -> Iterator[Pair]:
    if fit.plan:
        yield "Memory", verdict_words(fit.plan), ""
    if details and details.longest_context:
        yield "Context", f"Up to {units.tokens(details.longest_context)} fits", terms.CONTEXT
    if fit.quality:
        yield "Quality", fit.quality.label.capitalize(), terms.QUALITY
    if fit.model.kl_mean:
        yield "Difference", f"{fit.model.kl_mean:.3f} KL divergence, published", terms.KL_DIVERGENCE
