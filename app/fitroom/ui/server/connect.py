"""The address, the key, and a snippet for each client."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from PySide6.QtWidgets import QGridLayout, QListWidget, QWidget

from fitroom.domain import units
from fitroom.domain.engine import Kind
from fitroom.domain.server import Endpoint, ServerState
from fitroom.planning.search import LEAST_AGENT_CONTEXT
from fitroom.ui.kit.notices import Banner
from fitroom.ui.kit.theme import WIDE
from fitroom.ui.kit.widgets import (
    STRETCH,
    button,
    code_font,
    code_view,
    column,
    copy_text,
    label,
    panel,
    row,
)
from fitroom.workflows.serving.snippets import CLIENTS, Target

_HIDDEN_KEY = "xxxxxxxx"
_OTHER_ENGINE = (
    "Clients talk to this engine directly. Claude Code works only if it has Anthropic's routes."
)
_FACTS = {
    "OpenAI base URL": "api_url",
    "Anthropic base URL": "url",
    "Key": "api_key",
    "Model name": "model",
}


class ConnectPanel(QWidget):
    def __init__(
        self, given: Callable[[Endpoint], object], plan_for_agents: Callable[[], object]
    ) -> None:
        """`given` hears that the address has been copied, and so must not move."""
        super().__init__()
        self._given, self._plan_for_agents = given, plan_for_agents
        self._target: Target | None = None
        self._empty = label("Run a model, and its address and key appear here.", "muted")
        self._advice = Banner(dismissible=False)
        self._values = {name: label() for name in _FACTS.values()}
        self.clients = QListWidget()
        self.clients.setAccessibleName("Client")
        self.clients.addItems([client.name for client in CLIENTS])
        self.clients.setCurrentRow(0)
        self.clients.setFixedWidth(140)
        self.clients.currentRowChanged.connect(self._show_snippet)
        self._where, self.snippet = label(role="muted"), code_view("Snippet")
        copy = button("Copy snippet", self._copy_snippet, "primary")
        clients = row(self.clients, column(row(self._where, STRETCH, copy), self.snippet))
        self._body = panel(column(self._advice, self._facts(), clients, spacing=WIDE))
        layout = column(self._empty, self._body)
        layout.addStretch(0)
        layout.setStretch(1, 1)
        self.setLayout(layout)

    def _facts(self) -> QGridLayout:
        grid = QGridLayout()
        for number, (title, name) in enumerate(_FACTS.items()):
            copy = button("Copy", partial(self._copy_fact, name), "quiet")
            copy.setAccessibleName(f"Copy the {title}")
            self._values[name].setFont(code_font())
            line, side = number % 2, number // 2 * 3
            grid.addWidget(label(title, "muted"), line, side)
            grid.addLayout(row(self._values[name], copy, STRETCH), line, side + 1)
            grid.setColumnStretch(side + 1, 1)
        return grid

    def show_state(self, state: ServerState) -> None:
        self._target = None
        if state.endpoint and state.launch:
            context = state.launch.plan.context
            self._target = Target(state.endpoint, context, sys.platform == "win32")
            for name, value in self._values.items():
                value.setText(getattr(self._on_screen().endpoint, name))
            self._show_snippet()
            self._advice.hide()
            if state.launch.engine.kind is not Kind.LLAMA_CPP:
                self._advice.say(_OTHER_ENGINE)
            elif context < LEAST_AGENT_CONTEXT:
                text = (
                    f"This run has {units.tokens(context)} tokens of context. Coding agents need "
                    f"{units.tokens(LEAST_AGENT_CONTEXT)} or more."
                )
                self._advice.say(text, {"Restart for agents": self._plan_for_agents})
        self._empty.setVisible(self._target is None)
        self._body.setVisible(self._target is not None)

    def _on_screen(self) -> Target:
        """The key stays off the screen, which may be shared or photographed."""
        assert self._target
        return replace(self._target, endpoint=replace(self._target.endpoint, api_key=_HIDDEN_KEY))

    def _show_snippet(self) -> None:
        if self._target:
            client = CLIENTS[self.clients.currentRow()]
            self._where.setText(f"{client.where} The copy has the real key.")
            self.snippet.setPlainText(client.snippet(self._on_screen()))

    def _copy_snippet(self) -> None:
        if self._target:
            copy_text(CLIENTS[self.clients.currentRow()].snippet(self._target))
            self._given(self._target.endpoint)

    def _copy_fact(self, name: str) -> None:
        if self._target:
            copy_text(getattr(self._target.endpoint, name))
            self._given(self._target.endpoint)
