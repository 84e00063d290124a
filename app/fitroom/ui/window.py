"""The main window: a sidebar, the pages, the work in progress and the status strip."""

import importlib
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QIcon, QKeySequence, QPaintEvent, QShortcut
from PySide6.QtWidgets import QButtonGroup, QFrame, QPushButton, QStackedWidget, QWidget

from fitroom.domain.errors import FitroomError, Fix
from fitroom.domain.task import Progress, Task
from fitroom.domain.wishes import Wishes
from fitroom.storage.resources import resource
from fitroom.ui.kit.job import Job
from fitroom.ui.kit.notices import Actions, Banner, ProgressPanel
from fitroom.ui.kit.theme import GAP, MARGIN, SMALL
from fitroom.ui.kit.widgets import STRETCH, button, column, label, panel, row
from fitroom.ui.status_strip import StatusStrip
from fitroom.workflows.runtime import Runtime

# The page `name` is the class `NamePage` in ui/name/page.py, made when it is first shown.
PAGES = ("models", "chat", "server", "tune", "library", "engines", "settings")
_MAX_NOTICES = 4


def _icon(name: str) -> QIcon:
    return QIcon(str(resource("icons", f"{name}.svg")))


class MainWindow(QWidget):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self.page_name = ""
        self.painted = False
        self._notices: deque[str] = deque(maxlen=_MAX_NOTICES)
        self._pages: dict[str, QWidget] = {}
        self._tabs: dict[str, QPushButton] = {}
        self._stack = QStackedWidget()
        self.banner = Banner()
        self._launch = Job(self, self.show_error)
        self.progress = ProgressPanel(self._launch.cancel)
        self._launch.progressed.connect(self.progress.show_progress)
        self._launch.told.connect(self.show_notice)
        news = column(self.banner, self.progress)
        news.setContentsMargins(MARGIN, 0, MARGIN, GAP)
        body = column(self._stack, news, spacing=0)
        body.setStretch(0, 1)
        self.strip = StatusStrip(self)
        self.setLayout(column(row(self._sidebar(), body, spacing=0), self.strip, spacing=0))
        self.setAcceptDrops(True)
        QShortcut(QKeySequence("Ctrl+N"), self, lambda: self._open("chat").new_chat())
        QShortcut(QKeySequence("Ctrl+K"), self, lambda: self._open("chat").sidebar.begin_search())
        self.setWindowTitle("Fitroom")
        self.setWindowIcon(_icon("fitroom"))
        self.resize(1280, 720)

    def _sidebar(self) -> QFrame:
        group = QButtonGroup(self)
        for number, name in enumerate(PAGES, 1):
            tab = button(
                f" {name.title()}", partial(self.show_page, name), "page", f"Ctrl+{number}"
            )
            tab.setIcon(_icon(name))
            tab.setIconSize(QSize(18, 18))
            tab.setCheckable(True)
            QShortcut(QKeySequence(f"Ctrl+{number}"), self, tab.click)
            tab.setFocusPolicy(Qt.FocusPolicy.TabFocus)
            group.addButton(tab)
            self._tabs[name] = tab
        logo = label()
        logo.setPixmap(_icon("fitroom").pixmap(24, 24))
        brand = row(logo, label("Fitroom", "heading"), STRETCH, margin=GAP)
        *tabs, settings = self._tabs.values()
        sidebar = panel(
            column(brand, *tabs, STRETCH, settings, spacing=SMALL, margin=GAP), "sidebar"
        )
        sidebar.setFixedWidth(136)
        return sidebar

    def page(self, name: str) -> Any:
        if name not in self._pages:
            module = importlib.import_module(f"fitroom.ui.{name}.page")
            self._pages[name] = getattr(module, f"{name.title()}Page")(self)
            self._stack.addWidget(self._pages[name])
        return self._pages[name]

    def show_page(self, name: str, tab: str = "") -> None:
        if name != self.page_name and not self._tabs[name].hasFocus():
            self._stack.setFocus()  # or else Qt hands it to the first tab; a page may still take it
        self._stack.setCurrentWidget(self.page(name))
        self._tabs[name].setChecked(True)
        self.page_name = name
        if tab:
            self.page(name).show_tab(tab)

    def show_source(self, source: str) -> None:
        self._open("models").open_source(source)

    def _open(self, name: str) -> Any:
        self.show_page(name)
        return self.page(name)

    def run(self, ref: str, wishes: Wishes, profile: str | None = None) -> None:
        def work(task: Task) -> None:
            from fitroom.workflows.serving.launch import run_model

            run_model(self.runtime, ref, wishes, task, profile)

        self._start(work, lambda: self.show_page("chat"))

    def show_error(self, error: FitroomError) -> None:
        actions: Actions = {}
        if error.fix is Fix.OPEN_SETTINGS:
            actions = {error.fix.label: partial(self.show_page, "settings")}
        elif error.fix is Fix.UPDATE_ENGINE and not self._launched:
            actions = {"Open Engines": partial(self.show_page, "engines")}
        elif error.fix and self._launched:
            actions = {error.fix.label: partial(self._apply, error.fix)}
        self._notices.clear()
        self.banner.fail(error, actions)

    def show_notice(self, text: str) -> None:
        """Notices add up until they are dismissed, so that none hides the one before it."""
        if self.banner.isHidden():
            self._notices.clear()
        if text not in self._notices:
            self._notices.append(text)
        self.banner.say("\n".join(self._notices))

    @property
    def _launched(self) -> bool:
        return self.runtime.server.request is not None

    def _apply(self, fix: Fix) -> None:
        def work(task: Task) -> None:
            from fitroom.workflows.serving.fixes import apply_fix

            apply_fix(self.runtime, fix, task)

        self._start(work, lambda: None)

    def _start(self, work: Callable[[Task], None], done: Callable[[], None]) -> None:
        def announced(task: Task) -> None:
            task.report(Progress("Getting ready"))
            work(task)

        self.banner.hide()
        self._launch.start(announced, lambda _: done())

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.painted:
            self.painted = True
            QTimer.singleShot(0, self, self._wake)

    def _wake(self) -> None:
        """Start what runs in the background, with its imports off the UI thread."""
        runtime = self.runtime

        def work(_: Task) -> None:
            runtime.gauges.start()
            runtime.downloads.resume_saved()

        def done(_: None) -> None:
            from fitroom.ui.server.presence import attach

            self.strip.start()
            attach(self)

        Job(self, self.show_error).start(work, done)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        paths = [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]
        self._open("library").add_paths(paths)
