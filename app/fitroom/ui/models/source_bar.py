"""Which model the table shows: one from the catalogue, the hub or this computer."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QComboBox, QLineEdit, QMenu, QWidget

from fitroom.core.errors import FitroomError
from fitroom.core.feed import Feed
from fitroom.core.model import Repository
from fitroom.core.task import Task
from fitroom.ui.kit.dialogs import pick_path
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import button, row, tooltip
from fitroom.ui.models.reader import Reader
from fitroom.ui.runtime import Runtime

if TYPE_CHECKING:
    from fitroom.models.catalogue import ModelFamily

_MOST_GLANCES = 8  # each costs a listing and a header
_PUBLISHER = "Who made these quants of the model. The first is the one that Fitroom suggests."


def _combo(name: str, characters: int) -> QComboBox:
    box = QComboBox(maxVisibleItems=24, minimumContentsLength=characters)
    box.setAccessibleName(name)
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    return box


class SourceBar(QWidget):
    chosen = Signal(str)
    failed = Signal(object)

    def __init__(self, runtime: Runtime, reader: Reader) -> None:
        super().__init__()
        self._runtime = runtime
        self._workspace = runtime.workspace
        self._reader = reader
        self._search = Job(self, self._fail)
        self._glancing = Job(self, self._fail)
        self._glances: Feed[dict[str, str]] = Feed({})
        self._sources: dict[str, Sequence[Repository]] = {}  # of each one's model
        self.choice = _combo("Model", 13)
        self.publisher = _combo("Publisher", 9)
        self.publisher.setToolTip(tooltip(_PUBLISHER))
        for box in (self.choice, self.publisher):
            box.activated.connect(lambda _, box=box: self.chosen.emit(box.currentData()))
        self.words = QLineEdit(clearButtonEnabled=True, maxLength=2000)
        self.words.setPlaceholderText("Search Hugging Face, or paste an address")
        self.words.setAccessibleName("Search Hugging Face")
        self.words.returnPressed.connect(self._look_up)
        self._go = button("Search", self._look_up)
        self.results = QMenu(self)
        self.results.aboutToHide.connect(self._glancing.cancel)
        watch(self._glances, self, self._show_glances)
        opening = button("Open file…", self._pick)
        self.setLayout(row(self.choice, self.publisher, self.words, self._go, opening))

    def offer(self, models: Sequence[tuple["ModelFamily", Sequence[Repository]]]) -> None:
        for place, (family, sources) in enumerate(models):
            self._sources |= {source.ref: sources for source in sources}
            if self.choice.findData(sources[0].ref) < 0:
                self.choice.insertItem(place, family.title, sources[0].ref)

    def show_repository(self, repository: Repository) -> None:
        sources = self._sources.get(repository.ref, [repository])
        if self.choice.findData(sources[0].ref) < 0:
            self.choice.addItem(repository.title, repository.ref)
        self.choice.setCurrentIndex(self.choice.findData(sources[0].ref))
        if self.publisher.currentData() != repository.ref:
            self.publisher.clear()
            for source in sources:
                owner = source.ref.partition("/")[0] * bool(source.card_url) or "This computer"
                self.publisher.addItem(owner + ", MTP" * ("MTP" in source.ref), source.ref)
            self.publisher.setCurrentIndex(self.publisher.findData(repository.ref))
        self.publisher.setEnabled(len(sources) > 1)

    def _pick(self) -> None:
        kinds = "GGUF models (*.gguf);;All files (*)"
        pick_path(self, "Open a model", "file", lambda p: self.chosen.emit(str(p)), kinds=kinds)

    def _look_up(self) -> None:
        words = self.words.text().strip()
        if words:
            self._go.setText("Searching…")
            self._search.start(partial(self._find, words), partial(self._show_results, words))

    def _find(self, words: str, task: Task) -> tuple[str, ...] | None:
        from fitroom.models.find import is_source, search_hub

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
            action.setData(ref)
            action.triggered.connect(lambda _=False, ref=ref: self.chosen.emit(ref))
        if not found:
            self.results.addAction("No GGUF repository matches that.").setEnabled(False)
        self.results.setMinimumWidth(self.words.width())
        self.results.popup(self.words.mapToGlobal(self.words.rect().bottomLeft()))
        self._glancing.start(partial(self._glance, found[:_MOST_GLANCES]))

    def _glance(self, refs: Sequence[str], task: Task) -> None:
        from fitroom.fitting.browse import glance

        snapshot = self._runtime.client.snapshot(self._reader.what_if)
        glances = {}
        for ref in refs:
            with suppress(FitroomError):  # opening the repository says what is wrong
                glances[ref] = glance(snapshot, ref, {}, task)
            task.cancel.check()
            self._glances.publish(dict(glances))

    def _show_glances(self, glances: dict[str, str]) -> None:
        for action in self.results.actions():
            words = glances.get(action.data())
            if words:
                action.setText(f"{action.data()}\t{words}".replace("&", "&&"))

    def _fail(self, error: FitroomError) -> None:
        self._go.setText("Search")
        self.failed.emit(error)
