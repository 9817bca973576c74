"""Time limits on the code that pickling runs, which may be anyone's `__reduce__`."""

from __future__ import annotations

import contextlib
import gc
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_TICK_SECONDS = 0.1
_MAX_RECURSION = 4000
"""With a limit that a cell has raised, pickling a long chain of objects would overflow the C stack."""


class Overdue(BaseException):
    """Raised in code that has run past its limit. `except Exception` does not swallow it."""


class Watchdog:
    """Interrupts the main thread.

    Attributes:
        step_deadline: An earlier deadline, by `time.monotonic`, for the present step. `limit` resets it.
    """

    def __init__(self) -> None:
        self._deadline = self.step_deadline = math.inf
        self._has_fired = False

    @contextlib.contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Raise `Overdue` in the block once it has taken this long. It works inside `running`."""
        self._deadline, self.step_deadline = time.monotonic() + seconds, math.inf
        try:
            yield
        finally:
            self._deadline = math.inf

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Watch during one request. No thread is left afterwards, since it would stand in a fork's way."""
        with contextlib.ExitStack() as stack:
            if (depth := sys.getrecursionlimit()) > _MAX_RECURSION:
                stack.callback(sys.setrecursionlimit, depth)
                sys.setrecursionlimit(_MAX_RECURSION)
            if gc.isenabled():  # Making millions of objects would set off one full collection after another.
                stack.callback(gc.enable)
                gc.disable()
            # Off the main thread, or out of threads, the host's own timeout is what is left.
            with contextlib.suppress(ValueError, RuntimeError):
                previous = signal.signal(signal.SIGINT, self._on_signal)
                stack.callback(signal.signal, signal.SIGINT, previous or signal.default_int_handler)
                done = threading.Event()
                thread = threading.Thread(target=self._watch, args=(done, threading.get_ident()), daemon=True)
                thread.start()
                stack.callback(thread.join)
                stack.callback(done.set)
            yield

    def _is_overdue(self) -> bool:
        return self._deadline < math.inf and time.monotonic() > min(self._deadline, self.step_deadline)

    def _watch(self, done: threading.Event, main: int) -> None:
        while not done.wait(_TICK_SECONDS):
            if self._is_overdue():
                self._has_fired = True
                if sys.platform == "win32":
                    signal.raise_signal(signal.SIGINT)
                else:  # Only a signal to that very thread ends a sleep, or a wait for a lock.
                    signal.pthread_kill(main, signal.SIGINT)

    def _on_signal(self, number: int, frame: Any) -> None:
        is_ours, self._has_fired = self._has_fired, False
        if not is_ours:
            raise KeyboardInterrupt
        if self._is_overdue():
            raise Overdue


watchdog = Watchdog()
