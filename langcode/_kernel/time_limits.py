"""Puts time limits on code that reads the user's values, where any `__reduce__` or `__getstate__` may hang."""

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
"""If a cell has raised the recursion limit above this, pickling a long chain of objects could overflow the C stack."""


class Overdue(BaseException):
    """Raised inside code that has run past its time limit. It is a `BaseException`, to get past `except Exception`."""


class TimeLimits:
    """Interrupts the main thread when a deadline has passed.

    Wrap a whole request in `enforced()`, and each operation within it in `limit(seconds)`.

    Attributes:
        step_deadline: An earlier deadline, by `time.monotonic`, for one step of the operation. `limit` resets it.
    """

    def __init__(self) -> None:
        self._deadline = self.step_deadline = math.inf
        self._has_fired = False

    @contextlib.contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Raise `Overdue` in the block once it has taken this long. This has an effect only inside `enforced`."""
        self._deadline, self.step_deadline = time.monotonic() + seconds, math.inf
        try:
            yield
        finally:
            self._deadline = math.inf

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Run the thread that checks the deadlines, with garbage collection paused and recursion capped.

        The thread ends with the block, since a kernel with an extra thread cannot be forked safely.
        """
        with contextlib.ExitStack() as stack:
            if (depth := sys.getrecursionlimit()) > _MAX_RECURSION:
                stack.callback(sys.setrecursionlimit, depth)
                sys.setrecursionlimit(_MAX_RECURSION)
            if gc.isenabled():  # Making millions of objects would set off one full collection after another.
                stack.callback(gc.enable)
                gc.disable()
            # This fails off the main thread, or if no thread can be started. Only the host's timeout applies
            # then.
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
                else:  # Only a signal to the main thread itself ends its sleep, or its wait for a lock.
                    signal.pthread_kill(main, signal.SIGINT)

    def _on_signal(self, number: int, frame: Any) -> None:
        is_ours, self._has_fired = self._has_fired, False
        if not is_ours:
            raise KeyboardInterrupt
        if self._is_overdue():
            raise Overdue


time_limits = TimeLimits()
