"""The Engines page: a tab for each kind of engine."""

from PySide6.QtWidgets import QWidget

from fitroom.ui.engines.builds import BuildsTab
from fitroom.ui.engines.commands import CommandsTab
from fitroom.ui.engines.ollama import OllamaTab
from fitroom.ui.engines.remote import RemoteTab
from fitroom.ui.engines.vllm import VllmTab
from fitroom.ui.engines.workers import WorkersTab
from fitroom.ui.kit.theme import GAP, MARGIN
from fitroom.ui.kit.widgets import column, page_header, tabs
from fitroom.ui.shell import Shell

_TABS = {
    "llama.cpp": ("llama.cpp", BuildsTab),
    "ollama": ("Ollama", OllamaTab),
    "vllm": ("vLLM", VllmTab),
    "remote": ("Remote servers", RemoteTab),
    "commands": ("Any other engine", CommandsTab),
    "workers": ("Several computers", WorkersTab),
}


class EnginesPage(QWidget):
    def __init__(self, shell: Shell) -> None:
        super().__init__()
        self._tabs = tabs("Kinds of engine", {title: make(shell) for title, make in _TABS.values()})
        layout = column(page_header("Engines"), self._tabs, spacing=GAP)
        layout.setContentsMargins(MARGIN, MARGIN, MARGIN, 0)
        self.setLayout(layout)

    def show_tab(self, name: str) -> None:
        self._tabs.setCurrentIndex(list(_TABS).index(name))
