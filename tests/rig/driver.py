"""Uses the real window outside pytest, for benchmarks and screenshots."""

import time
from contextlib import contextmanager

from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QWidget

from fitroom.core.server import Phase
from fitroom.storage.workspace import Workspace
from fitroom.ui.application import open_main_window
from fitroom.ui.kit.job import finish_jobs
from fitroom.ui.runtime import Runtime


class Driver:
    def __init__(self, window):
        self.window = window

    def wait(self, seconds):
        loop = QEventLoop()
        QTimer.singleShot(round(seconds * 1000), loop.quit)
        loop.exec()

    def wait_for(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.window.banner.text.text()
            self.wait(0.25)

    def run(self, model, options):
        """Press Run, and return the server's state once Chat has opened."""
        state = self.window.runtime.client.state
        self.window.show_page("server")
        self.window.run(str(model), options)
        self.wait_for(lambda: self.window.page_name == "chat" and state.value.phase is Phase.READY)
        self.window.banner.hide()
        return state.value

    def new_chat(self):
        self.window.activateWindow()
        self.wait(0.1)
        QTest.keyClick(self.window, Qt.Key.Key_N, Qt.KeyboardModifier.ControlModifier)
        self.wait(0.3)

    def send(self, text):
        """Type a message, and return the time at which Enter was pressed."""
        widgets = self.window.page("chat").findChildren(QWidget)
        (composer,) = [widget for widget in widgets if widget.accessibleName() == "Message"]
        QTest.keyClicks(composer, text)
        self.wait(0.1)
        pressed = time.perf_counter()
        QTest.keyClick(composer, Qt.Key.Key_Return)
        return pressed


@contextmanager
def driven_window():
    app, runtime = QApplication([]), Runtime(Workspace.default())
    try:
        yield Driver(open_main_window(runtime))
    finally:
        finish_jobs()
        runtime.close()
        app.shutdown()
