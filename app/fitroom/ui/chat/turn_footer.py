"""What stands under a finished message: how it ended, its versions, its buttons and figures."""

from functools import partial

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtWidgets import QPushButton, QWidget

from fitroom.chat.conversation import Role, Turn
from fitroom.chat.wording import ending_note, stats_line
from fitroom.ui.chat.menus import new_menu
from fitroom.ui.kit import terms
from fitroom.ui.kit.icons import copy_button, icon_button
from fitroom.ui.kit.theme import GAP, SMALL
from fitroom.ui.kit.widgets import STRETCH, button, column, label, row


class TurnFooter(QWidget):
    editing = Signal()
    answering = Signal(int)  # the question to answer again, or the answer to go on with
    switching = Signal(int)  # to this version
    comparing = Signal()
    choosing_model = Signal(QWidget)  # for a new answer, under this button
    forking = Signal()
    deleting = Signal()

    def __init__(self, turn: Turn, is_last: bool, busy: bool) -> None:
        super().__init__()
        message, layout = turn.message, column(spacing=SMALL)
        asks = message.role is Role.USER
        if note := ending_note(message):
            layout.addLayout(ending := row(label(note, "warning"), STRETCH))
            if is_last and not busy:
                ending.insertWidget(1, button("Continue", partial(self.answering.emit, message.id)))
        actions = [
            icon_button("edit", "Edit", self.editing.emit, "Edit, and keep this version too")
        ]
        if not asks and turn.is_reply:
            again = partial(self.answering.emit, message.parent_id)
            actions.append(icon_button("again", "Regenerate", again, "Write another answer"))
        tip = "Fork, delete" if asks else "Regenerate with another model, fork, delete"
        self._more = icon_button("more", "Message actions", lambda: self._show_menu(turn), tip)
        actions.append(self._more)
        for action in actions:
            action.setEnabled(not busy)
        copy = copy_button("Copy message", lambda: message.content)
        line = row(*self._versions(turn, busy), copy, *actions, spacing=0)
        left_out = "Left out: not sent to the model" if turn.left_out else ""
        if asks:
            line.insertWidget(0, label(left_out, "caption"), 1, Qt.AlignmentFlag.AlignRight)
            line.insertSpacing(1, GAP)
        else:
            figures = " · ".join(filter(None, (left_out, stats_line(message.stats))))
            line.addSpacing(GAP)
            line.addWidget(label(figures, "caption", wrap=True, tip=terms.explain(figures)), 1)
        layout.addLayout(line)
        self.setLayout(layout)

    def _show_menu(self, turn: Turn) -> None:
        menu = new_menu(self)
        if turn.message.role is Role.ASSISTANT and turn.is_reply:
            menu.addAction("Regenerate with…", lambda: self.choosing_model.emit(self._more))
        menu.addAction("Fork to a new chat", self.forking.emit)
        menu.addAction("Delete this message…", self.deleting.emit)
        menu.popup(self._more.mapToGlobal(QPoint(0, self._more.height())))

    def _versions(self, turn: Turn, busy: bool) -> list[QWidget]:
        versions = turn.versions
        if len(versions) < 2:
            return []
        at = versions.index(turn.message.id)

        def arrow(name: str, title: str, to: int) -> QPushButton:
            widget = icon_button(name, title, lambda: self.switching.emit(versions[to]))
            widget.setEnabled(0 <= to < len(versions) and not busy)
            return widget

        compare = icon_button("compare", "Compare", self.comparing.emit, "Compare side by side")
        compare.setEnabled(not busy)
        return [
            arrow("left", "Previous version", at - 1),
            label(f"{at + 1} / {len(versions)}", "caption"),
            arrow("right", "Next version", at + 1),
            *([compare] if turn.message.role is Role.ASSISTANT else []),
        ]
