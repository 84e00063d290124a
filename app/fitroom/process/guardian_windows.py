"""Kills a child process on Windows when Fitroom exits, with a job object that we hold open."""

import ctypes
import subprocess
import sys
from collections.abc import Sequence
from ctypes import wintypes
from typing import Any

import psutil

assert sys.platform == "win32"
_KILL_ON_JOB_CLOSE = 0x2000
_EXTENDED_LIMIT_INFORMATION = 9
_CREATE_SUSPENDED = 0x4
_SET_QUOTA_AND_TERMINATE = 0x0100 | 0x0001


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("PerProcessUserTimeLimit", ctypes.c_int64),
        ("PerJobUserTimeLimit", ctypes.c_int64),
        ("LimitFlags", wintypes.DWORD),
        ("MinimumWorkingSetSize", ctypes.c_size_t),
        ("MaximumWorkingSetSize", ctypes.c_size_t),
        ("ActiveProcessLimit", wintypes.DWORD),
        ("Affinity", ctypes.c_size_t),
        ("PriorityClass", wintypes.DWORD),
        ("SchedulingClass", wintypes.DWORD),
    )


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (
        ("BasicLimitInformation", _BasicLimits),
        ("IoInfo", ctypes.c_uint64 * 6),
        ("ProcessMemoryLimit", ctypes.c_size_t),
        ("JobMemoryLimit", ctypes.c_size_t),
        ("PeakProcessMemoryUsed", ctypes.c_size_t),
        ("PeakJobMemoryUsed", ctypes.c_size_t),
    )


_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE
_kernel.OpenProcess.restype = wintypes.HANDLE


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class Guardian:
    def __init__(self) -> None:
        self._job = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        limits = _ExtendedLimits(_BasicLimits(LimitFlags=_KILL_ON_JOB_CLOSE))
        _checked(
            _kernel.SetInformationJobObject(
                self._job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
            )
        )

    def spawn(self, argv: Sequence[str], options: dict[str, Any]) -> "subprocess.Popen[bytes]":
        # The child is suspended until it is in the job, so that its own children start there too.
        flags = options.get("creationflags", 0) | _CREATE_SUSPENDED
        child = subprocess.Popen(argv, **options | {"creationflags": flags})
        try:
            opened = _kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, child.pid)
            handle = wintypes.HANDLE(_checked(opened))
            try:
                _checked(_kernel.AssignProcessToJobObject(self._job, handle))
            finally:
                _kernel.CloseHandle(handle)
            psutil.Process(child.pid).resume()
        except BaseException:
            child.kill()
            child.communicate()
            raise
        return child

    def ask_to_stop(self) -> None:
        """Terminate the job.

        A child without a console cannot be asked to stop, and an engine has nothing to save.
        """
        _kernel.TerminateJobObject(self._job, 1)

    def close(self) -> None:
        """Kill whatever is left."""
        if self._job:
            _kernel.CloseHandle(self._job)
            self._job = wintypes.HANDLE()
