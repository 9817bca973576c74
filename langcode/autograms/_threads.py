"""A turn is blocking code, since an autogram's own Python is. This lets an async caller await one."""

from __future__ import annotations

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from langcode._concurrency import wait

T = TypeVar("T")

_UNWIND_SECONDS = 5


async def in_thread(work: Callable[[Callable[..., Any]], T], cancel: Callable[[], None]) -> T:
    """Run `work` on a thread of its own, giving it a way to call async functions on the caller's loop.

    If the caller is cancelled, `cancel` is called and the thread gets a moment to put things back.
    """
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    ended: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work(portal.call))
        except BaseException as error:
            outcome.set_exception(error)
        ended.set_result(None)

    async with BlockingPortal() as portal:
        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
        try:
            await wait(ended)
        finally:
            if not ended.done():
                cancel()
                with anyio.move_on_after(_UNWIND_SECONDS, shield=True):
                    await portal.stop(cancel_remaining=True)
                    await wait(ended)
    return outcome.result()
