"""The times to first paint, to the picks and to a new service; and the idle memory."""

import compileall
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import psutil

import fitroom
from fitroom.client.client import Client
from fitroom.core.task import Task
from fitroom.launch.server_settings import Overrides
from fitroom.service.address import is_running
from fitroom.storage.workspace import Workspace
from tests.fixtures.data import service_process
from tests.fixtures.serving import until
from tests.rig.display import virtual_display

RUNS = 7
SETTLE_SECONDS = 15
EMPTY = """
from PySide6.QtWidgets import QApplication, QWidget
class Window(QWidget):
    def paintEvent(self, event):
        print(flush=True)
app = QApplication([])
window = Window()
window.resize(1280, 720)
window.show()
app.exec()
"""
# The window wakes the rest of the app once its first paint is over.
OURS = """
from fitroom.__main__ import main
from fitroom.ui.window import MainWindow
wake = MainWindow._wake
MainWindow._wake = lambda window: (print(flush=True), wake(window))
main()
"""
# A second line follows once the cards are there.
WITH_PICKS = OURS.replace(
    "main()",
    """from fitroom.ui.models.picks import PicksView
show = PicksView._show
PicksView._show = lambda view, found: (show(view, found), print(flush=True))
main()""",
)


@contextmanager
def painted(script):
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "the window did not open"
            yield process, (time.perf_counter() - began) * 1000
        finally:
            process.kill()
    until(lambda: not is_running(Workspace.default()))


def first_paint_ms(script):
    with painted(script) as (_, milliseconds):
        return milliseconds


def picks_ms():
    """From the first paint."""
    with painted(WITH_PICKS) as (process, _):
        began = time.perf_counter()
        assert process.stdout.readline(), "there were no picks"
        return (time.perf_counter() - began) * 1000


def idle_mib(script=OURS):
    """Return the window's and the service's resident memory, once the Models page is full."""
    with painted(script) as (process, _):
        time.sleep(SETTLE_SECONDS)
        both = (psutil.Process(process.pid), service_process(Workspace.default().home))
        return [round(each.memory_info().rss / 2**20, 1) for each in both]


def service_start_ms():
    """Return the time that a first Run would wait for the service, if nothing had started it."""
    with closing(Client(Workspace.default())) as client:
        began = time.perf_counter()
        client.listen(Task(), Overrides(0))
        return (time.perf_counter() - began) * 1000


def measure(folder, only):
    compileall.compile_dir(fitroom.__path__[0], quiet=1)  # as installing it does
    with virtual_display():
        first_picks = picks_ms()  # from an empty data folder, so it includes the RAM probe
        window_mib, service_mib = idle_mib()
        picks = statistics.median(picks_ms() for _ in range(RUNS))
        pairs = [(first_paint_ms(EMPTY), first_paint_ms(OURS)) for _ in range(RUNS)]
    empty, ours = map(statistics.median, zip(*pairs, strict=True))
    return {
        "ratio": round(ours / empty, 2),
        "first_paint_ms": round(ours),
        "empty_window_ms": round(empty),
        "picks_ms": round(picks),
        "first_picks_ms": round(first_picks),
        "service_start_ms": round(statistics.median(service_start_ms() for _ in range(RUNS))),
        "idle_window_mib": window_mib,
        "idle_service_mib": service_mib,
        "idle_mib": round(window_mib + service_mib, 1),
    }
