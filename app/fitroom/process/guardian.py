"""This operating system's way of tying a child's life to ours."""

import sys

if sys.platform == "win32":
    from fitroom.process.guardian_windows import Guardian
else:
    from fitroom.process.guardian_posix import Guardian

__all__ = ["Guardian"]
