"""The models that are loaded, with Unload and Pin, and the latest requests."""

from collections.abc import Iterable, Sequence
from functools import partial

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QHeaderView, QTreeWidget, QTreeWidgetItem, QWidget

from fitroom.client.wording import (
    MODEL_COLUMNS,
    REQUEST_COLUMNS,
    model_cells,
    request_cells,
)
from fitroom.service.protocol import LoadedModel
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.theme import WIDE
from fitroom.ui.kit.watch import watch
from fitroom.ui.kit.widgets import STRETCH, button, column, label, row, tooltip
from fitroom.ui.shell import Shell

_PIN = "A pinned model does not sleep, and is not unloaded to make room for another."
_UNLOAD = "Frees its memory once it has finished its answers. A request for it loads it again."
_REQUESTS = "Tokens of each prompt that were read and reused, and of its answer. No text is kept."
_MODELS_HEIGHT = 132


class _Table(QTreeWidget):
    def __init__(self, name: str, columns: Sequence[str]) -> None:
        super().__init__()
        self._shown: tuple[list[list[str]], Sequence[str]] = ([], ())
        self.setAccessibleName(name)
        self.setRootIsDecorated(False)
        self.setUniformRowHeights(True)
        self.setHeaderLabels(list(columns))
        self.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)

    def show_rows(self, rows: Iterable[Sequence[str]], keys: Sequence[str] = ()) -> None:
        """The selected row stays selected, by its key."""
        cells = [list(row) for row in rows]
        if (cells, keys) == self._shown:
            return
        selected = self.selected_key
        self._shown = (cells, keys)
        items = [QTreeWidgetItem(row) for row in cells]
        self.clear()
        self.addTopLevelItems(items)
        last = self.columnCount() - 1
        for item in items:
            item.setToolTip(last, tooltip(item.text(last)))
        if keys:
            self.setCurrentItem(items[keys.index(selected) if selected in keys else 0])

    @property
    def selected_key(self) -> str | None:
        keys = self._shown[1]
        row = self.currentIndex().row()
        return keys[row] if 0 <= row < len(keys) else None


class TrafficPanel(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._client = shell.runtime.client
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
        watch(self._client.status, self, self._refresh)

    def showEvent(self, event: QShowEvent) -> None:
        self._refresh()

    def _refresh(self, _: object = None) -> None:
        if self.isVisible():
            status = self._client.status.value
            keys = [model.key for model in status.loaded]
            self.models.show_rows(map(model_cells, status.loaded), keys)
            self.requests.show_rows(map(request_cells, status.recent))
            self._show_buttons()

    @property
    def _selected(self) -> LoadedModel | None:
        return self._client.status.value.model(self.models.selected_key or "")

    def _show_buttons(self) -> None:
        model = self._selected
        self._pin.setText("Unpin" if model and model.keep_loaded else "Pin")
        self._pin.setEnabled(model is not None and not model.phase.is_down)
        self._unload.setEnabled(model is not None)

    def _toggle_pin(self) -> None:
        model = self._selected
        if model:
            self._pinning.start(partial(self._client.keep_loaded, model, not model.keep_loaded))

    def _unload_chosen(self) -> None:
        model = self._selected
        if model:
            self._unloading.start(partial(self._client.unload, model))
