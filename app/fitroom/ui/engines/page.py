"""The Engines page: a tab for each kind of engine."""

from PySide6.QtWidgets import QTabWidget, QWidget

from fitroom.ui.engines.builds import BuildsTab
from fitroom.ui.engines.ollama import OllamaTab
from fitroom.ui.engines.remote import RemoteTab
from fitroom.ui.engines.vllm import VllmTab
from fitroom.ui.engines.workers import WorkersTab
from fitroom.ui.kit.theme import MARGIN
from fitroom.ui.kit.widgets import column, label
from fitroom.ui.shell import Shell

_TABS = {
    "llama.cpp": ("llama.cpp", BuildsTab),
    "ollama": ("Ollama", OllamaTab),
    "vllm": ("vLLM", VllmTab),
    "remote": ("Remote servers", RemoteTab),
    "workers": ("Several computers", WorkersTab),
}


class EnginesPage(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._tabs = QTabWidget()
        self._tabs.setAccessibleName("Kinds of engine")
        for title, make in _TABS.values():
            self._tabs.addTab(make(shell), title)
        self.setLayout(column(label("Engines", "title"), self._tabs, margin=MARGIN))

    def show_tab(self, name: str) -> None:
        self._tabs.setCurrentIndex(list(_TABS).index(name))
