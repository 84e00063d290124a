"""Where the frozen app starts."""

import os
import sys


def supply_streams() -> None:
    """A windowed program on Windows has no standard streams, and libraries expect them."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115, PTH123


def keep_libraries_to_ourselves() -> None:
    """PyInstaller points the loader at our libraries, and children inherit that.

    They may be older than those that an engine, or the browser that opens a link, needs.
    """
    if sys.platform == "linux":  # our own loader has read the variable already
        os.environ.pop("LD_LIBRARY_PATH", None)
        if original := os.environ.pop("LD_LIBRARY_PATH_ORIG", None):
            os.environ["LD_LIBRARY_PATH"] = original
    elif sys.platform == "win32":
        import ctypes

        os.add_dll_directory(sys._MEIPASS)  # for the modules that we import late; not inherited
        ctypes.windll.kernel32.SetDllDirectoryW(None)


supply_streams()
keep_libraries_to_ourselves()
if os.environ.pop("FITROOM_SELF_CHECK", None):  # The processes that it starts must not check too.
    from self_check import main
else:
    from fitroom.__main__ import main

sys.exit(main())
