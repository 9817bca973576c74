"""Interrupts in a kernel on Windows.

A Jupyter client sets an event, and a thread of ipykernel's then calls `interrupt_main`. That only leaves a note
for the main thread, which does not see it while it sleeps or waits for a subprocess.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import signal
import sys

from ipykernel import parentpoller

assert sys.platform == "win32"

_CTRL_C_EVENT = 0
_UTF_8 = 65001


def wake_on_interrupt() -> None:
    """Make an interrupt a Ctrl-C. If others share the console, make it a SIGINT, which at least ends a sleep."""
    if vars(parentpoller)["interrupt_main"] is not _thread.interrupt_main:
        return
    attached = (ctypes.c_uint32 * 2)()
    count = ctypes.WinDLL("kernel32").GetConsoleProcessList(attached, len(attached))
    # A virtual environment's python.exe is a launcher, which stays as the parent.
    ours = {os.getpid(), os.getppid()} if sys.prefix != sys.base_prefix else {os.getpid()}
    if 0 < count <= len(attached) and set(attached[:count]) <= ours:
        use_own_console()
    else:
        vars(parentpoller)["interrupt_main"] = lambda: signal.raise_signal(signal.SIGINT)


def use_own_console() -> None:
    """Make an interrupt a Ctrl-C, which reaches subprocesses too. The console must be this kernel's alone."""
    kernel32 = ctypes.WinDLL("kernel32")
    kernel32.SetConsoleOutputCP(_UTF_8)  # Console programs print in this, even into a pipe.
    kernel32.SetConsoleCtrlHandler(None, False)  # A host that ignores Ctrl-C passes that on.

    def interrupt() -> None:
        if not kernel32.GenerateConsoleCtrlEvent(_CTRL_C_EVENT, 0):
            signal.raise_signal(signal.SIGINT)

    vars(parentpoller)["interrupt_main"] = interrupt
