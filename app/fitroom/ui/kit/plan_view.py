"""A plan in full: its memory, its reasons, and behind disclosures its terms, parts and command."""

from collections.abc import Sequence

from PySide6.QtWidgets import QWidget

from fitroom.core import units
from fitroom.core.machine import Machine
from fitroom.core.plan import Plan
from fitroom.launch.shell import OWN_SHELL, write_command
from fitroom.ui.kit import terms
from fitroom.ui.kit.icons import copy_button
from fitroom.ui.kit.memory_bar import MemoryBar, pools
from fitroom.ui.kit.pairs import Pairs
from fitroom.ui.kit.theme import GAP, SMALL
from fitroom.ui.kit.widgets import (
    STRETCH,
    Disclosure,
    clear,
    code_view,
    column,
    label,
    panel,
    row,
    show_text,
)


class PlanView(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._bar = MemoryBar()
        self._warnings = label(role="warning", wrap=True)
        self._reasons = Pairs(GAP, "muted")
        self._parts = column(spacing=SMALL // 2)
        self._terms = label(role="muted", wrap=True)
        self._explain = Disclosure("What these words mean", self._terms)
        self._command = code_view("Command")
        self._command.setFixedHeight(150)
        copy = copy_button("Copy the command", self._command.toPlainText, "Copy")
        command = panel(column(self._command, row(STRETCH, copy)))
        self._show_command = Disclosure("Show command", command)
        folded = column(
            self._explain,
            Disclosure("Where the memory goes", panel(self._parts)),
            self._show_command,
            spacing=0,
        )
        self.setLayout(column(self._bar, self._warnings, self._reasons, folded))

    def show_plan(self, plan: Plan, machine: Machine, argv: Sequence[str] = ()) -> None:
        self._bar.show_plan(plan, machine)
        show_text(self._warnings, "\n\n".join(f"⚠ {warning}" for warning in plan.warnings))
        self._reasons.show_pairs(("•", reason, terms.explain(reason)) for reason in plan.reasons)
        self._terms.setText(terms.explain(" ".join((*plan.warnings, *plan.reasons))))
        self._explain.setVisible(bool(self._terms.text()))
        self._command.setPlainText(write_command(argv, OWN_SHELL))
        self._show_command.setVisible(bool(argv))
        clear(self._parts)
        for pool in pools(plan, machine):
            if pool.parts_mib:
                self._parts.addWidget(label(pool.name, "strong"))
            for part, mib in pool.parts_mib:
                name = label(part, "muted", tip=terms.explain(part))
                self._parts.addLayout(row(name, STRETCH, label(units.memory(mib), "muted")))
