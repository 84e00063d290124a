"""Questions, file choosers and the file manager. None of them runs a nested event loop."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QDialog, QFileDialog, QWidget

from fitroom.core.task import Answer, Choice, Question
from fitroom.ui.kit.theme import MARGIN
from fitroom.ui.kit.widgets import STRETCH, button, column, label, row

Picks = Literal["file", "folder", "new file"]
_MODES = {
    "file": QFileDialog.FileMode.ExistingFile,
    "folder": QFileDialog.FileMode.Directory,
    "new file": QFileDialog.FileMode.AnyFile,
}


def pick_path(
    parent: QWidget,
    title: str,
    picks: Picks,
    chosen: Callable[[Path], object],
    name: str = "",
    kinds: str = "",
) -> None:
    dialog = QFileDialog(parent, title, filter=kinds)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.setFileMode(_MODES[picks])
    if picks == "new file":
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
    dialog.selectFile(name)
    dialog.fileSelected.connect(lambda path: chosen(Path(path)))
    dialog.open()


def open_folder(folder: Path) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(folder))


class QuestionDialog(QDialog):
    """Calls `answered` once: with the user's answer, or with None for Cancel."""

    def __init__(
        self, parent: QWidget, question: Question, answered: Callable[[Answer | None], object]
    ) -> None:
        super().__init__(parent.window())
        self.question = question
        self._answer: Answer | None = None
        self.setWindowTitle("Fitroom")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(480)
        buttons = row(STRETCH, button("Cancel", self.reject))
        for choice in reversed(question.choices):
            first = choice is question.choices[0]
            widget = button(choice.label, partial(self._choose, choice), "primary" if first else "")
            buttons.addWidget(widget)
            widget.setDefault(first)
        text = label(question.text, wrap=True)
        self.setLayout(column(text, buttons, spacing=MARGIN, margin=MARGIN))
        widget.setFocus()
        self.finished.connect(lambda: answered(self._answer))

    def _choose(self, choice: Choice) -> None:
        if choice.picks:
            pick_path(self, choice.label, choice.picks, partial(self._finish, choice.key))
        else:
            self._finish(choice.key, None)

    def _finish(self, key: str, path: Path | None) -> None:
        self._answer = Answer(key, path)
        self.accept()


def confirm(parent: QWidget, text: str, verb: str, action: Callable[[], object]) -> None:
    question = Question("confirm", text, (Choice("yes", verb),))
    QuestionDialog(parent, question, lambda answer: answer and action()).open()


def bring_forward(window: QWidget) -> None:
    window.setWindowState(window.windowState() & ~Qt.WindowState.WindowMinimized)
    window.show()
    window.raise_()
    window.activateWindow()
