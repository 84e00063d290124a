"""This operating system's module. Each has the same functions."""

import sys

if sys.platform == "win32":
    from fitroom.hardware import windows as system
elif sys.platform == "darwin":
    from fitroom.hardware import macos as system
else:
    from fitroom.hardware import linux as system

__all__ = ["system"]
