"""`./run test --windows [PYTEST ARGUMENTS]`"""

import os
import signal
import sys
from pathlib import Path

from tests.rig import assets
from tests.rig.windows.image import PYTHON, developers_computer

MAIN_JOB = "tests/end_to_end/test_main_job.py"
MOST_WORKERS = 4
# Every file costs much under Wine, and pytest would rewrite all of each package that has a plugin.
PLUGINS = ("pytestqt.plugin", "pytest_timeout", "xdist.plugin")
OPTIONS = ("--disable-plugin-autoload", *(f"-p{name}" for name in PLUGINS))
# Not by PYTHONIOENCODING, which would hide the code page from the programs that the tests start.
PYTEST = (
    "import sys, pytest; sys.stdout.reconfigure(encoding='utf-8', line_buffering=True); "
    "sys.exit(pytest.main())"
)


def files_with_system_tests():
    """Name them, because under Wine it takes a minute just to import every test."""
    root = Path(__file__).parents[3]
    files = sorted((root / "tests").rglob("test_*.py"))
    marked = (file for file in files if "on_every_system" in file.read_text(encoding="utf-8"))
    return [file.relative_to(root).as_posix() for file in marked]


def main(arguments):
    if not assets.DEBIAN:
        sys.exit("The Windows rig needs x86-64 Debian.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    with developers_computer() as (windows, checkout):

        def pytest(*words, **variables):
            command = (PYTHON, "-c", PYTEST, *OPTIONS, *words)
            return windows.call(*command, cwd=checkout, **variables)

        if arguments:
            return pytest(*arguments)
        workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
        status = pytest(MAIN_JOB, QT_QPA_PLATFORM="windows")
        if status:
            return status
        # The rest paint off screen, where their windows cannot take each other's focus.
        # A timeout kills a worker, and past its limit of those xdist would leave the rest unrun.
        spread = (f"-n{workers}", "--dist=worksteal", "--max-worker-restart=10000")
        return pytest("-m", "system", *spread, *files_with_system_tests())


sys.exit(main(sys.argv[1:]))
