"""A real X display that nobody sees."""

import os
import subprocess
from contextlib import contextmanager


@contextmanager
def virtual_display(size="1920x1080"):
    """Point Qt, in this process and its children, at a new Xvfb."""
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", f"{size}x24"]
    before = dict(os.environ)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            os.environ.update(DISPLAY=f":{int(server.stdout.readline())}", QT_QPA_PLATFORM="xcb")
            yield os.environ["DISPLAY"]
        finally:
            server.terminate()
            for name in ("DISPLAY", "QT_QPA_PLATFORM"):
                os.environ.pop(name, None)
                if name in before:
                    os.environ[name] = before[name]
