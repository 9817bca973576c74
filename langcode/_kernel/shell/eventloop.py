"""The kernel's asyncio loop, and what an interrupt does.

The loop runs between cells and during cells that await. Other cells run outside it, as a script does.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import select
import selectors
import signal
import socket
from collections.abc import Coroutine, Iterator, Sequence
from types import FrameType
from typing import Any


def _new_loop() -> asyncio.AbstractEventLoop:
    # A fork would share an epoll set with its parent. poll() keeps no state, so pending tasks can be copied.
    return asyncio.SelectorEventLoop(selectors.PollSelector())


class EventLoop:
    def __init__(self) -> None:
        self.loop: Any = _new_loop()
        self._awaiting: asyncio.Future[Any] | None = None
        self._in_cell = False
        self._in_code = 0
        self._interrupt_due = False
        self.code_was_reached = False

    @property
    def descriptors(self) -> list[int]:
        return [] if self.loop.is_closed() else [self.loop._ssock.fileno(), self.loop._csock.fileno()]

    def detach_from_parent(self) -> None:
        """After a fork: take a wake-up channel that no other process reads."""
        for fresh, descriptor in zip(socket.socketpair(), self.descriptors):
            with fresh:
                fresh.setblocking(False)
                os.dup2(fresh.fileno(), descriptor, inheritable=False)

    def _ready(self) -> Any:
        if self.loop.is_closed():
            self.loop = _new_loop()
        asyncio.set_event_loop(self.loop)  # `asyncio.run` unsets it.
        return self.loop

    def idle(self, descriptors: Sequence[int]) -> set[int]:
        """Run background tasks until one of the descriptors is readable, and give those that are."""
        try:
            return self._idle(self._ready(), descriptors)
        except BaseException:  # From a task, or a signal handler, that an earlier cell left behind.
            return set()

    def _idle(self, loop: Any, descriptors: Sequence[int]) -> set[int]:
        if not (loop._ready or loop._scheduled) and len(loop._selector.get_map()) == 1:
            # With nothing to run, the loop would only add to the next cell's delay.
            poller = select.poll()
            for descriptor in (*descriptors, loop._ssock.fileno()):
                poller.register(descriptor, select.POLLIN)
            readable = {descriptor for descriptor, _ in poller.poll()}
            if loop._ssock.fileno() not in readable:
                return readable
        readable = set()

        def wake(descriptor: int) -> None:
            readable.add(descriptor)
            loop.stop()

        try:
            for descriptor in descriptors:
                loop.add_reader(descriptor, wake, descriptor)
            loop.run_forever()
        finally:
            for descriptor in descriptors:
                loop.remove_reader(descriptor)
        return readable

    def run(self, cell: Coroutine[Any, Any, Any]) -> Any:
        """IPython's `loop_runner`."""
        loop = self._ready()
        task = self._awaiting = loop.create_task(cell)
        try:
            while not task.done():
                try:
                    loop.run_until_complete(task)
                except (KeyboardInterrupt, SystemExit):  # From another task, which ends the loop's run.
                    task.cancel()
                except RuntimeError:
                    if loop.is_running() or loop.is_closed():
                        raise
            return task.result()
        finally:
            self._awaiting = None

    def ignore_interrupts(self) -> None:
        """Until the next cell. This also undoes whatever handler the last cell installed."""
        self._in_cell = False
        signal.signal(signal.SIGINT, self._on_interrupt)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def accept_interrupts(self) -> None:
        self._ready()
        self._in_code, self._interrupt_due, self._in_cell = 0, False, True
        self.code_was_reached = False

    @contextlib.contextmanager
    def running_code(self) -> Iterator[bool]:
        """Marks the cell's own code. Gives whether an interrupt came before it."""
        self._in_code += 1
        self.code_was_reached = True
        due, self._interrupt_due = self._interrupt_due, False
        try:
            yield due
        finally:
            self._in_code -= 1

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if not self._in_cell:
            return
        if not self._in_code and not self._interrupt_due:
            # IPython's bookkeeping gets one chance to finish, so that it is not left half done.
            self._interrupt_due = True
        elif self._awaiting is not None and self.loop.is_running() and not asyncio.current_task(self.loop):
            self.loop.call_soon_threadsafe(self._awaiting.cancel)
        else:
            raise KeyboardInterrupt
