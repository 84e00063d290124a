"""Opens the window, or says why it cannot."""

import os
import sys

WITHOUT_A_WINDOW = (
    'The command line needs none. Try: fitroom ask starter "What is the capital of France?"\n'
    "`fitroom --help` lists the other commands."
)


def open_window() -> int:
    screens = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    if sys.platform == "linux" and not any(map(os.environ.get, screens)):
        return refuse("there is no display to open a window on")
    try:
        from fitroom.ui.application import run_application
    except ImportError as error:
        return refuse(f"Qt cannot load, so there is no window ({error})")
    return run_application(refuse)


def refuse(cause: str) -> int:
    print(f"fitroom: {cause}.\n{WITHOUT_A_WINDOW}", file=sys.stderr, flush=True)
    return 1
