"""The notice under the messages that the model no longer sees, with their summary."""

from functools import partial

from PySide6.QtCore import QSize, Qt
from PySide6.QtWidgets import QDialog, QPlainTextEdit, QWidget

from fitroom.chat.chats import ChatController
from fitroom.chat.conversation import Dropped
from fitroom.chat.wording import dropped_note
from fitroom.ui.kit.theme import GAP, MARGIN
from fitroom.ui.kit.widgets import STRETCH, button, column, label, panel, row

_SIZE = QSize(620, 360)


def dropped_notice(parent: QWidget, dropped: Dropped, controller: ChatController) -> QWidget:
    notice = row(label(dropped_note(dropped), wrap=True), margin=GAP)
    notice.setStretch(0, 1)
    tip = ""
    if dropped.summary:
        edit = partial(_edit_summary, parent, dropped, controller)
        notice.addWidget(button("Read or edit the summary", edit, "link"))
        tip = "Discard the summary, and send the messages themselves"
    notice.addWidget(button("Include again", controller.include_all_turns, "link", tip))
    return panel(notice, "info" if dropped.summarised == dropped.count else "warning-box")


def _edit_summary(parent: QWidget, dropped: Dropped, controller: ChatController) -> None:
    dialog = QDialog(parent.window())
    dialog.setWindowTitle("Summary")
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    text = QPlainTextEdit(tabChangesFocus=True)
    text.setPlainText(dropped.summary)
    text.setAccessibleName("Summary")
    text.setMinimumSize(_SIZE)
    save = button("Save", dialog.accept, "primary")
    text.textChanged.connect(lambda: save.setEnabled(bool(text.toPlainText().strip())))
    dialog.accepted.connect(lambda: controller.set_summary(dropped.summary_id, text.toPlainText()))
    words = label("The model is given this in place of the older messages.", "muted")
    foot = row(words, STRETCH, button("Cancel", dialog.reject), save)
    dialog.setLayout(column(text, foot, margin=MARGIN))
    dialog.open()
