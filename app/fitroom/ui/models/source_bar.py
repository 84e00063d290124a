"""Which model the table shows: one from the catalogue, the hub or this computer."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QLineEdit, QMenu, QWidget

from fitroom.domain.errors import FitroomError
from fitroom.domain.model import Repository
from fitroom.domain.task import Task
from fitroom.storage.workspace import Workspace
from fitroom.ui.kit.dialogs import pick_path
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.widgets import button, row


class SourceBar(QWidget):
    chosen = Signal(str)
    failed = Signal(object)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._search = Job(self, self._fail)
        self.choice = QComboBox(maxVisibleItems=24, minimumContentsLength=32)
        self.choice.setAccessibleName("Model")
        self.choice.setSizeAdjustPolicy(
            QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )
        self.choice.activated.connect(lambda: self.chosen.emit(self.choice.currentData()))
        self.words = QLineEdit(clearButtonEnabled=True, maxLength=2000)
        self.words.setPlaceholderText("Search Hugging Face, or paste a repository or its address")
        self.words.setAccessibleName("Search Hugging Face")
        self.words.returnPressed.connect(self._look_up)
        self._go = button("Search", self._look_up)
        self.results = QMenu(self)
        self.setLayout(row(self.choice, self.words, self._go, button("Open file…", self._pick)))

    def offer(self, repositories: Sequence[Repository]) -> None:
        for repository in repositories:
            if self.choice.findData(repository.ref) < 0:
                self.choice.addItem(repository.title, repository.ref)

    def show_repository(self, repository: Repository) -> None:
        self.offer([repository])
        self.choice.setCurrentIndex(self.choice.findData(repository.ref))

    def _pick(self) -> None:
        kinds = "GGUF models (*.gguf);;All files (*)"
        pick_path(self, "Open a model", "file", lambda p: self.chosen.emit(str(p)), kinds=kinds)

    def _look_up(self) -> None:
        words = self.words.text().strip()
        if words:
            self._go.setText("Searching…")
            self._search.start(partial(self._find, words), partial(self._show_results, words))

    def _find(self, words: str, task: Task) -> tuple[str, ...] | None:
        from fitroom.library.find import is_source, search_hub

        if is_source(self._workspace, words):
            return None
        return search_hub(self._workspace, words, task)

    def _show_results(self, words: str, found: tuple[str, ...] | None) -> None:
        self._go.setText("Search")
        if found is None:
            self.chosen.emit(words)
            return
        self.results.clear()
        for ref in found:
            action = self.results.addAction(ref.replace("&", "&&"))
            action.triggered.connect(lambda _=False, ref=ref: self.chosen.emit(ref))
        if not found:
            self.results.addAction("No GGUF repository matches that.").setEnabled(False)
        self.results.setMinimumWidth(self.words.width())
        self.results.popup(self.words.mapToGlobal(self.words.rect().bottomLeft()))

    def _fail(self, error: FitroomError) -> None:
        self._go.setText("Search")
        self.failed.emit(error)
