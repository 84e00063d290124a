"""The widgets for tool calls: a folded row in an answer, and the bar that asks for approval."""

from functools import partial

from PySide6.QtCore import QTimer, Signal
from PySide6.QtWidgets import QFrame, QWidget

from fitroom.chat.calling import shown_arguments
from fitroom.chat.tools.approvals import Approval, Approvals
from fitroom.chat.wording import call_title
from fitroom.net.chat_api.request import CallState, ToolCall
from fitroom.ui.kit.theme import GAP, SMALL, WIDE
from fitroom.ui.kit.widgets import STRETCH, button, code_view, column, label, row, show_text

_LINE_PX = 17
_LINE_CHARS = 70
_MAX_LINES = 12
_DOUBLE_CLICK_MS = 400  # the second click of a double click must not approve the next call


def _height_for(text: str) -> int:
    lines = sum(1 + len(line) // _LINE_CHARS for line in text.split("\n"))
    return min(lines, _MAX_LINES) * _LINE_PX + WIDE + GAP


class CallView(QWidget):
    """One tool call in an answer, which unfolds to show its arguments and its result."""

    unfolding = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._call: ToolCall | None = None
        self._toggle = button("", self._unfold, "quiet", "Its arguments and its result")
        self._toggle.setAccessibleName("Tool call")
        self._failure = label(role="note", wrap=True)
        self._failure.setIndent(WIDE + SMALL)
        self._text = code_view("Arguments and result")
        self.setLayout(column(row(self._toggle, STRETCH), self._failure, self._text, spacing=0))
        self._text.hide()

    def show_call(self, call: ToolCall) -> None:
        if call != self._call:
            self._call = call
            self._fill()

    def _unfold(self) -> None:
        self.unfolding.emit()
        self._text.setVisible(self._text.isHidden())
        self._fill()

    def _fill(self) -> None:
        assert self._call is not None
        call = self._call
        is_open = not self._text.isHidden()
        self._toggle.setText(f"{'▾' if is_open else '▸'} {call_title(call)}".replace("&", "&&"))
        has_failed = call.state is CallState.FAILED and not is_open
        show_text(self._failure, " ".join(call.result[:200].split()) if has_failed else "")
        if is_open:
            text = f"{shown_arguments(call)}\n\n{call.result}".strip()
            self._text.setPlainText(text)
            self._text.setFixedHeight(_height_for(text))


class ApprovalBar(QFrame):
    """Asks the user whether a tool call may run."""

    def __init__(self, approvals: Approvals) -> None:
        super().__init__()
        self.setProperty("role", "info")
        self._approvals = approvals
        self._chat_id = 0
        self._call: ToolCall | None = None
        self._title = label(role="strong", wrap=True)
        self._server = label(role="note", wrap=True)
        self._arguments = code_view("Arguments")
        self._buttons = [button(each.value, partial(self._decide, each)) for each in Approval]
        self._buttons[0].setProperty("role", "primary")
        self._ready = QTimer(self, singleShot=True, interval=_DOUBLE_CLICK_MS)
        self._ready.timeout.connect(partial(self._enable, True))
        buttons = row(STRETCH, *reversed(self._buttons))
        self.setLayout(column(self._title, self._server, self._arguments, buttons, margin=WIDE))
        self.hide()

    def show_chat(self, chat_id: int) -> None:
        """Show the call that waits for approval in this chat, or hide the bar if none does."""
        call = self._approvals.waiting.value.get(chat_id)
        if call is not None and call is not self._call:
            self._title.setText(f"Run {call.name}?")
            self._server.setText(f"Server: {call.server}. Arguments:")
            text = shown_arguments(call)
            self._arguments.setPlainText(text)
            self._arguments.setFixedHeight(_height_for(text))
            self._enable(False)
            self._ready.start()
        self._chat_id = chat_id
        self._call = call
        self.setVisible(call is not None)

    def _enable(self, enabled: bool) -> None:
        for each in self._buttons:
            each.setEnabled(enabled)

    def _decide(self, approval: Approval) -> None:
        if self._call is not None:
            self._approvals.decide(self._chat_id, self._call, approval)
