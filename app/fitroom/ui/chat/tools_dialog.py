"""Adds and removes MCP servers, and chooses those whose tools the open chat may use."""

from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QDialog, QFrame, QLineEdit, QWidget

from fitroom.chat.answers import Answers
from fitroom.chat.tools.masking import is_secret_name
from fitroom.chat.tools.servers import ToolServer, read_servers
from fitroom.core.errors import FitroomError
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import Banner
from fitroom.ui.kit.theme import GAP, MARGIN, SMALL, WIDE
from fitroom.ui.kit.widgets import (
    STRETCH,
    Disclosure,
    button,
    clear,
    code_view,
    column,
    label,
    panel,
    row,
    scrolling,
    set_role,
)

_ABOUT = (
    "An MCP server gives the model tools, such as web search or your files. Tick those that this "
    "chat may use. You are asked before each call."
)
_TRUST = "A server can do whatever you can on this computer. Add only those that you trust."
_MAX_FIELDS = 100
_EXAMPLE = '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}'


class ToolsDialog(QDialog):
    def __init__(self, parent: QWidget, answers: Answers) -> None:
        super().__init__(parent.window())
        self.setWindowTitle("Tools")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.resize(620, 520)
        self._answers = answers
        self._tools = answers.tools
        self._chosen = set(answers.controller.opened.value.chat.options.tool_servers)
        self._pasted: list[ToolServer] = []
        self._failure = Banner()
        self._list = column()
        self._job = Job(self, self._failure.fail)
        self.json = code_view("mcpServers JSON")
        self.json.setReadOnly(False)
        self.json.setTabChangesFocus(True)
        self.json.setPlaceholderText(f"Paste the JSON from the server's instructions:\n{_EXAMPLE}")
        self.json.setFixedHeight(96)
        self.json.textChanged.connect(self._read)
        self._questions = column(spacing=SMALL)
        self._fields: dict[str, QLineEdit] = {}
        self._preview = label(wrap=True)
        self._add = button("Add", self._add_pasted, "primary")
        adding = row(self._preview, self._add, spacing=WIDE)
        adding.setStretch(0, 1)
        self._adding = Disclosure("Add servers", panel(column(self.json, self._questions, adding)))
        content = scrolling(column(self._list, self._adding, STRETCH, spacing=WIDE))
        parts = (label(_ABOUT, "muted", wrap=True), self._failure, content)
        done = row(STRETCH, button("Done", self.accept))
        self.setLayout(column(*parts, done, spacing=WIDE, margin=MARGIN))
        self._read()
        self._job.start(lambda _: self._tools.descriptions(), self._show_servers)

    def _show_servers(self, descriptions: dict[str, str]) -> None:
        clear(self._list)
        for removed in self._chosen - descriptions.keys():
            self._choose(removed, False)
        self._adding.set_open(not descriptions)
        for name, description in descriptions.items():
            self._list.addWidget(self._card(name, description))

    def _card(self, name: str, description: str) -> QFrame:
        box = QCheckBox(name.replace("&", "&&"))
        status = label(role="caption")
        failure = Banner()
        remove = button("Remove", partial(self._remove, name), "quiet")
        remove.setAutoDefault(False)
        lines = (row(box, STRETCH, status, remove), label(description, "caption", wrap=True))
        card = panel(column(*lines, failure, spacing=SMALL, margin=GAP + SMALL), "card")

        def fail(error: FitroomError) -> None:
            box.setChecked(False)
            failure.fail(error)

        def start(is_on: bool) -> None:
            self._choose(name, is_on)
            failure.hide()
            status.setText("Starting…" if is_on else "")
            job.start(partial(self._tools.start, name) if is_on else lambda _: "", status.setText)

        job = Job(card, fail)
        box.toggled.connect(start)
        box.setChecked(name in self._chosen)
        return card

    def _choose(self, name: str, is_on: bool) -> None:
        self._chosen = self._chosen | {name} if is_on else self._chosen - {name}
        self._answers.controller.change_options(tool_servers=tuple(sorted(self._chosen)))
        if not is_on:
            self._tools.approvals.forget(name)

    def _read(self) -> None:
        text = self.json.toPlainText()
        words = _TRUST
        role = "muted"
        try:
            self._pasted = read_servers(text) if text.strip() else []
        except FitroomError as error:
            self._pasted = []
            words = error.message
            role = "warning"
        lines = [f"{server.name}: {server.description}" for server in self._pasted]
        warnings = filter(None, (server.warning for server in self._pasted))
        lines += [f"⚠ {warning}" for warning in warnings]
        self._preview.setText("\n".join([*lines, words]))
        set_role(self._preview, role)
        self._ask_for_variables()
        self._enable_add()

    def _ask_for_variables(self) -> None:
        """Show a field for each variable that has no value, and keep what was typed in it."""
        typed = self._values()
        names = [name for server in self._pasted for name in server.missing_variables]
        clear(self._questions)
        self._fields = {}
        before: QWidget = self.json
        for name in list(dict.fromkeys(names))[:_MAX_FIELDS]:
            question = f"Value of ${{{name}}}"
            field = QLineEdit(typed.get(name, ""))
            field.setAccessibleName(question)
            if is_secret_name(name):
                field.setEchoMode(QLineEdit.EchoMode.Password)
            field.textChanged.connect(self._enable_add)
            self._questions.addWidget(panel(row(label(question), field)))
            self.setTabOrder(before, field)
            self._fields[name] = field
            before = field

    def _values(self) -> dict[str, str]:
        return {name: field.text().strip() for name, field in self._fields.items()}

    def _enable_add(self) -> None:
        self._add.setEnabled(bool(self._pasted) and all(self._values().values()))

    def _add_pasted(self) -> None:
        servers = [server.with_entered(self._values()) for server in self._pasted]
        self._job.start(lambda _: self._tools.add(servers), self._show_added)

    def _show_added(self, descriptions: dict[str, str]) -> None:
        self.json.clear()
        self._show_servers(descriptions)

    def _remove(self, name: str) -> None:
        self._job.start(lambda _: self._tools.remove(name), self._show_servers)
