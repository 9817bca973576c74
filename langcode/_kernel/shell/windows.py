"""Makes interrupts work in a stock ipykernel on Windows.

To interrupt, a Jupyter client sets a Windows event, and one of ipykernel's threads then calls `interrupt_main`.
That only sets a flag, which the main thread does not check while it sleeps or waits for a subprocess.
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
    """Make an interrupt raise a real SIGINT, which ends a sleep. This is safe in a console shared with others."""
    if vars(parentpoller)["interrupt_main"] is _thread.interrupt_main:
        vars(parentpoller)["interrupt_main"] = lambda: signal.raise_signal(signal.SIGINT)


def use_own_console() -> None:
    """Make an interrupt send Ctrl-C, which also reaches subprocesses. The kernel must have a console of its own."""
    kernel32 = ctypes.WinDLL("kernel32")
    kernel32.SetConsoleOutputCP(_UTF_8)  # Console programs use this encoding, even for a pipe.
    kernel32.SetConsoleCtrlHandler(None, False)  # If the host ignores Ctrl-C, we have inherited that.

    def interrupt() -> None:
        if not kernel32.GenerateConsoleCtrlEvent(_CTRL_C_EVENT, 0):
            signal.raise_signal(signal.SIGINT)

    vars(parentpoller)["interrupt_main"] = interrupt
