"""Starts, interrupts and kills a tree of processes on Windows, with a job object. See also `posix.py`."""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from ctypes import wintypes

import psutil
from jupyter_client.win_interrupt import create_interrupt_event

assert sys.platform == "win32"

_CREATE_SUSPENDED = 0x4
_PROCESS_SET_QUOTA_AND_TERMINATE = 0x101
_PROCESS_ID_LIST, _EXTENDED_LIMITS = 3, 9
_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # Otherwise a crashed kernel could wait for a click on an error dialog.
_KILL_ON_JOB_CLOSE = 0x2000
_MAX_PIDS = 4096
_KILL_SECONDS = 5

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = wintypes.HANDLE


class _BasicLimits(ctypes.Structure):
    """JOBOBJECT_BASIC_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
    )


class _ExtendedLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (("basic", _BasicLimits), ("io", ctypes.c_uint64 * 6), ("memory", ctypes.c_size_t * 4))


class _ProcessIds(ctypes.Structure):
    """JOBOBJECT_BASIC_PROCESS_ID_LIST."""

    _fields_ = (
        ("assigned", wintypes.DWORD),
        ("listed", wintypes.DWORD),
        ("ids", ctypes.c_size_t * _MAX_PIDS),
    )


def _checked(result: int) -> int:
    """Return the result of a Windows API call, or raise the call's error if the result is zero."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class WindowsProcessTree:
    """A program, which is started with a hidden console of its own, together with its descendants.

    They are all in one job object, which no descendant can leave, so `mark` is not used. Only the host has the
    job's handle, so Windows kills every process in the job when the host ends.

    Attributes:
        leader: The program's own process. Its `stdout` has both its standard output and its standard error.
    """

    def __init__(self, argv: Sequence[str], env: dict[str, str], cwd: str, mark: str) -> None:
        self._job = wintypes.HANDLE(_checked(_kernel32.CreateJobObjectW(None, None)))
        event = create_interrupt_event()
        self._event = wintypes.HANDLE(event)
        try:
            limits = _ExtendedLimits(_BasicLimits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION))
            size = ctypes.sizeof(limits)
            _checked(
                _kernel32.SetInformationJobObject(self._job, _EXTENDED_LIMITS, ctypes.byref(limits), size)
            )
            self.leader = subprocess.Popen(
                # Windows would look for the program on the host's PATH, and not on the kernel's.
                [shutil.which(argv[0], path=env.get("PATH", os.defpath)) or argv[0], *argv[1:]],
                env=env | {"JPY_INTERRUPT_EVENT": str(event)},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [event]}),
                creationflags=subprocess.CREATE_NO_WINDOW | _CREATE_SUSPENDED,
            )
            self._join_and_resume()
        except BaseException:
            self.close()
            raise

    def _join_and_resume(self) -> None:
        """Put the suspended leader in the job, and only then let it run, so that no child starts outside the job."""
        handle = wintypes.HANDLE(
            _kernel32.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, self.leader.pid)
        )
        try:
            _checked(_kernel32.AssignProcessToJobObject(self._job, handle))
            psutil.Process(self.leader.pid).resume()
        except BaseException:
            with self.leader:
                self.leader.kill()
            raise
        finally:
            _kernel32.CloseHandle(handle)

    def pids(self) -> Collection[int]:
        """Return the ids of the leader and its descendants that are still alive."""
        found = _ProcessIds()
        size = ctypes.sizeof(found)
        _kernel32.QueryInformationJobObject(self._job, _PROCESS_ID_LIST, ctypes.byref(found), size, None)
        return list(found.ids[: found.listed])

    def interrupt(self) -> None:
        """Set the event that Jupyter kernels on Windows treat as an interrupt."""
        _kernel32.SetEvent(self._event)

    def kill(self) -> None:
        """Kill the leader and its descendants, and block until they have gone."""
        deadline = time.monotonic() + _KILL_SECONDS
        _kernel32.TerminateJobObject(self._job, 1)
        while self.pids() and time.monotonic() < deadline:
            time.sleep(0.005)

    def close(self) -> None:
        """Close the handles of the job and of the interrupt event."""
        _kernel32.CloseHandle(self._event)
        _kernel32.CloseHandle(self._job)
