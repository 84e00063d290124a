"""The frozen app's check of itself names modules of the app, and must follow their changes."""

import subprocess
import sys
from pathlib import Path

PACKAGING = Path(__file__).parents[2] / "packaging"


def test_it_passes_before_the_app_is_frozen():
    command = [sys.executable, "-c", "import self_check; raise SystemExit(self_check.main())"]
    done = subprocess.run(command, cwd=PACKAGING, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
