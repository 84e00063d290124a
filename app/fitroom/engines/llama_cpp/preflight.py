"""Checks, before any download, for faults of this computer that stop every official build."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from fitroom.core.errors import FitroomError, Fix
from fitroom.engines.llama_cpp.assets import Host
from fitroom.engines.llama_cpp.causes import VISUAL_CPP_REMEDY
from fitroom.engines.llama_cpp.diagnosis import NoBuildCanRun

_RUNTIME_LIBRARIES = {
    "x64": ("msvcp140.dll", "vcruntime140.dll", "vcruntime140_1.dll"),
    "arm64": ("msvcp140.dll", "vcruntime140.dll"),
}
# A program built since this version crashes at its first lock on an older runtime.
_OLDEST_RUNTIME = (14, 40)


def check_computer(host: Host, engines_folder: Path) -> None:
    """Raise an error if no official build could run here."""
    if host.system == "windows":
        _check_visual_cpp(host.architecture)
    if _forbids_programs(engines_folder):
        message = (
            f"No program can run from {engines_folder}, because its drive is mounted with noexec. "
            "Set FITROOM_HOME to a folder on another drive."
        )
        raise FitroomError("engine_blocked", message, Fix.RETRY)


def _check_visual_cpp(architecture: str) -> None:
    # Loading the DLLs would prove nothing: Python has its own copies, which the engine cannot use.
    system = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")
    folders = [system, *map(Path, os.get_exec_path())]
    missing = [  # Path.is_file raises for a folder that may not be read
        name
        for name in _RUNTIME_LIBRARIES.get(architecture, ())
        if not any(os.path.isfile(folder / name) for folder in folders)  # noqa: PTH113
    ]
    version = _visual_cpp_version(architecture)
    if missing:
        fault = f"which this computer lacks ({', '.join(missing)})"
    elif version and version < _OLDEST_RUNTIME:
        fault = "version {}.{} or later, and this computer has {}.{}".format(
            *_OLDEST_RUNTIME, *version
        )
    else:
        return
    message = f"llama.cpp needs the Visual C++ runtime, {fault}. {VISUAL_CPP_REMEDY}"
    raise NoBuildCanRun("missing_library", message, Fix.RETRY)


def _visual_cpp_version(architecture: str) -> tuple[int, int] | None:
    if sys.platform == "win32":
        import winreg

        path = rf"SOFTWARE\Microsoft\VisualStudio\14.0\VC\Runtimes\{architecture}"
        with suppress(OSError, ValueError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            major = int(winreg.QueryValueEx(key, "Major")[0])
            minor = int(winreg.QueryValueEx(key, "Minor")[0])
            return major, minor
    return None


def _forbids_programs(folder: Path) -> bool:
    if sys.platform == "linux":
        for place in (folder, *folder.parents):
            with suppress(OSError):
                return bool(os.statvfs(place).f_flag & os.ST_NOEXEC)
    return False
