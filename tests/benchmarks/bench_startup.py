"""Time to first paint beside an empty Qt window's, then to the picks; and the idle memory."""

import compileall
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

import fitroom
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
    """Resident memory once the scan is over and the Models page is full."""
    with painted(script) as (process, _):
        time.sleep(SETTLE_SECONDS)
        return round(psutil.Process(process.pid).memory_info().rss / 2**20, 1)


def measure(folder, only):
    compileall.compile_dir(fitroom.__path__[0], quiet=1)  # as installing it does
    with virtual_display():
        first_picks = picks_ms()  # from an empty data folder, so it includes the RAM probe
        idle = idle_mib()
        picks = statistics.median(picks_ms() for _ in range(RUNS))
        pairs = [(first_paint_ms(EMPTY), first_paint_ms(OURS)) for _ in range(RUNS)]
    empty, ours = map(statistics.median, zip(*pairs, strict=True))
    return {
        "ratio": round(ours / empty, 2),
        "first_paint_ms": round(ours),
        "empty_window_ms": round(empty),
        "picks_ms": round(picks),
        "first_picks_ms": round(first_picks),
        "idle_mib": idle,
    }
