"""Selects this operating system's Guardian, which kills a child process when Fitroom exits."""

import sys

if sys.platform == "win32":
    from fitroom.process.guardian_windows import Guardian
else:
    from fitroom.process.guardian_posix import Guardian

__all__ = ["Guardian"]
