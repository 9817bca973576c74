"""Lets code start an event loop of its own, although a stock ipykernel runs every request inside one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def outside_event_loop() -> Iterator[None]:
    """Hide the running loop and its current task, if there are any, so that `asyncio.run` works.

    From Python 3.14, the current task belongs to the thread. No other loop could run a task while it is set.
    """
    loop = asyncio._get_running_loop()
    if loop is None:
        yield
        return
    task = asyncio.current_task()
    if task is not None:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        asyncio.set_event_loop(loop)  # `asyncio.run` leaves no current loop.
        if task is not None:
            asyncio._enter_task(loop, task)
