"""Interrupts in a kernel on Windows.

A Jupyter client sets an event, and a thread of ipykernel's then calls `interrupt_main`. That only leaves a note
for the main thread, which does not see it while it sleeps or waits for a subprocess.
"""

from __future__ import annotations

import _thread
import ctypes
import signal
import sys

from ipykernel import parentpoller

assert sys.platform == "win32"

_CTRL_C_EVENT = 0
_UTF_8 = 65001


def wake_on_interrupt() -> None:
    """Make an interrupt a real SIGINT, which ends a sleep. It is safe in a console that others share."""
    if vars(parentpoller)["interrupt_main"] is _thread.interrupt_main:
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
