"""The table of models on this computer."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QKeyEvent, QResizeEvent
from PySide6.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem

from fitroom.core import units
from fitroom.models.library.collection import LibraryEntry
from fitroom.ui.kit import terms
from fitroom.ui.kit.theme import px
from fitroom.ui.kit.widgets import tooltip
from fitroom.ui.loaded_models import ModelsInUse

_COLUMNS = {
    "Model": "",
    "Quant": terms.QUANT,
    "Size": "",
    "Extras": f"{terms.MTP}\n\nImages: its projector is here. {terms.PROJECTOR}"
    "\n\nEmbedding: it turns text into numbers for searching, and writes no answers.",
    "Found in": "Files stay where they are. Only Fitroom's own can be deleted from here.",
    "Status": "Verified: its sha256 has been compared with the published one.",
}
_SIZE, _FOUND_IN = map(list(_COLUMNS).index, ("Size", "Found in"))
_ROOM_FOR_ALL = 800
_WIDTHS = (0, 130, 84, 110, 116, 130)
_STATUSES = {
    "ready": "Ready",
    "offline": "⚠ Offline",
    "incomplete": "⚠ Incomplete",
    "damaged": "⚠ Damaged",
    "unreadable": "⚠ Unreadable",
    "ollama_only": "⚠ Ollama only",
}


class _Item(QTreeWidgetItem):
    def __init__(self, entry: LibraryEntry) -> None:
        extras = (
            ("MTP", entry.has_mtp),
            ("Images", entry.sees_images),
            ("Embedding", entry.embeds),
        )
        super().__init__(
            [
                entry.model.name,
                "" if entry.shards[0].facts.error else entry.model.quant,
                units.file_size(entry.size_bytes),
                ", ".join(word for word, has in extras if has),
                entry.owner,
            ]
        )
        self.entry = entry
        self.setToolTip(0, tooltip(str(entry.path)))
        self.setToolTip(len(_COLUMNS) - 1, tooltip(entry.problem))

    def show_status(self, in_use: Mapping[Path | None, str]) -> None:
        entry = self.entry
        words = (
            "Verified" if entry.status == "ready" and entry.verified else _STATUSES[entry.status]
        )
        self.setText(len(_COLUMNS) - 1, in_use.get(entry.path, words))

    def __lt__(self, other: QTreeWidgetItem) -> bool:
        tree = self.treeWidget()
        column = tree.sortColumn() if tree else 0
        if column == _SIZE and isinstance(other, _Item):
            return self.entry.size_bytes < other.entry.size_bytes
        return self.text(column).casefold() < other.text(column).casefold()


class ModelTable(QTreeWidget):
    run_asked = Signal()
    delete_asked = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._items: list[_Item] = []
        self._words: list[str] = []
        self._in_use: dict[Path | None, str] = {}
        self.setAccessibleName("Models on this computer")
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setHeaderLabels(list(_COLUMNS))
        for column, tip in enumerate(_COLUMNS.values()):
            self.headerItem().setToolTip(column, tooltip(tip))
        self.header().setStretchLastSection(False)
        self.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.header().setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        self.setSortingEnabled(True)
        self.itemDoubleClicked.connect(self.run_asked)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.run_asked.emit()
        elif event.key() == Qt.Key.Key_Delete:
            self.delete_asked.emit()
        else:
            super().keyPressEvent(event)

    @property
    def entry(self) -> LibraryEntry | None:
        item = self.currentItem()
        return item.entry if isinstance(item, _Item) and not item.isHidden() else None

    @property
    def entries(self) -> list[LibraryEntry]:
        return [item.entry for item in self._items]

    def show_entries(
        self, entries: Sequence[LibraryEntry], select: LibraryEntry | None = None
    ) -> None:
        select = select or self.entry
        scrolled = self.verticalScrollBar().value()
        if list(entries) != self.entries:
            self.clear()
            self._items = [_Item(entry) for entry in entries]
            for item in self._items:
                item.show_status(self._in_use)
            self.setSortingEnabled(False)  # or Qt inserts them in reverse
            self.addTopLevelItems(self._items)
            self.setSortingEnabled(True)
            self.verticalScrollBar().setValue(scrolled)
        for item in self._items:
            if select and item.entry.path == select.path:
                self.setCurrentItem(item)
        self.show_only(" ".join(self._words))

    def show_loaded(self, loaded: ModelsInUse) -> None:
        before = self._in_use
        self._in_use = {model.path: f"● {word}" for model, word in loaded}
        for item in self._items if before != self._in_use else ():
            item.show_status(self._in_use)

    def resizeEvent(self, event: QResizeEvent) -> None:
        for column, width in enumerate(_WIDTHS[1:], 1):
            self.setColumnWidth(column, px(width))
        self.setColumnHidden(_FOUND_IN, self.width() < px(_ROOM_FOR_ALL))
        super().resizeEvent(event)

    def show_only(self, words: str) -> None:
        self._words = words.casefold().split()
        for item in self._items:
            text = " ".join((*map(item.text, range(len(_COLUMNS))), item.entry.model.ref))
            item.setHidden(not all(word in text.casefold() for word in self._words))
        if self.entry is None:
            self.setCurrentIndex(self.indexAt(self.viewport().rect().topLeft()))
