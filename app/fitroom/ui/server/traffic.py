"""The models that are loaded, with Unload and Pin, and the latest requests."""

from collections.abc import Iterable, Sequence

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem, QWidget

from fitroom.client.wording import (
    MODEL_COLUMNS,
    REQUEST_COLUMNS,
    model_cells,
    request_cells,
)
from fitroom.core.server import LoadedModel
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.theme import WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import STRETCH, button, column, label, row, tooltip
from fitroom.ui.shell import Shell

_PIN = "A pinned model does not sleep, and is not unloaded when a program asks for another."
_UNLOAD = "Frees its memory once it has finished its answers. A request for it loads it again."
_REQUESTS = "Tokens of each prompt that were read and reused, and of its answer. No text is kept."
_MODELS_HEIGHT = 132


class _Table(QTreeWidget):
    def __init__(self, name: str, columns: Sequence[str]) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setHeaderLabels(list(columns))
        self.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)

    def show_rows(self, rows: Iterable[Sequence[str]]) -> None:
        """The chosen row stays chosen, by its first cell."""
        chosen = self.chosen
        items = [QTreeWidgetItem(list(cells)) for cells in rows]
        self.clear()
        self.addTopLevelItems(items)
        for item in items:
            last = self.columnCount() - 1
            item.setToolTip(last, tooltip(item.text(last)))
            if item.text(0) == chosen and self.chosen is None:
                self.setCurrentItem(item)

    @property
    def chosen(self) -> str | None:
        item = self.currentItem()
        return item.text(0) if item else None


class TrafficPanel(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._pool = shell.runtime.pool
        self._unloading = Job(self, shell.show_error)
        self._pinning = Job(self, shell.show_error)
        self.models = _Table("Loaded models", MODEL_COLUMNS)
        self.models.setFixedHeight(_MODELS_HEIGHT)
        self.models.currentItemChanged.connect(self._show_buttons)
        self.requests = _Table("Recent requests", REQUEST_COLUMNS)
        self._pin = button("Pin", self._toggle_pin, tip=_PIN)
        self._unload = button("Unload", self._unload_chosen, tip=_UNLOAD)
        above = row(label("Loaded models", "strong"), STRETCH, self._pin, self._unload)
        hint = label(_REQUESTS, "muted", wrap=True)
        between = row(label("Recent requests", "strong"), hint)
        between.setStretchFactor(hint, 1)
        parts = column(above, self.models), column(between, self.requests)
        self.setLayout(column(*parts, spacing=WIDE))
        watch(self._pool.roster.loaded, self, self._refresh)
        watch(self._pool.port.recent, self, self._refresh)

    def showEvent(self, event: QShowEvent) -> None:
        self._refresh()

    def _refresh(self, _: object = None) -> None:
        if self.isVisible():
            self.models.show_rows(map(model_cells, self._pool.roster.loaded.value))
            if self.models.chosen is None and (first := self.models.topLevelItem(0)):
                self.models.setCurrentItem(first)
            self.requests.show_rows(map(request_cells, self._pool.port.recent.value))
            self._show_buttons()

    @property
    def _chosen(self) -> LoadedModel | None:
        loaded = self._pool.roster.loaded.value
        return next((model for model in loaded if model.id == self.models.chosen), None)

    def _show_buttons(self) -> None:
        model = self._chosen
        self._pin.setText("Unpin" if model and model.pinned else "Pin")
        for each in (self._pin, self._unload):
            each.setEnabled(model is not None)

    def _toggle_pin(self) -> None:
        model = self._chosen
        if model:
            self._pinning.start(lambda _: self._pool.pin(model.id, not model.pinned))

    def _unload_chosen(self) -> None:
        model = self._chosen
        if model:
            self._unloading.start(lambda _: self._pool.unload(model.id))
