"""Running an exposed function in the event loop that it belongs to, while the core loop waits."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio

from langcode._loop import callers, wait

T = TypeVar("T")

PATIENCE_SECONDS = 10.0

_tasks: set[asyncio.Task[None]] = set()


class Loop:
    """An asyncio loop, or a run of trio by its token."""

    def __init__(self, native: Any) -> None:
        self._native = native
        self._is_asyncio = isinstance(native, asyncio.AbstractEventLoop)

    @classmethod
    def current(cls) -> Loop:
        trio = sys.modules.get("trio")
        if trio is not None and trio.lowlevel.in_trio_task():
            return cls(trio.lowlevel.current_trio_token())
        return cls(asyncio.get_running_loop())

    @classmethod
    def langcodes(cls) -> Loop:
        return cls(callers.loop)

    def _call_soon(self, function: Callable[[], object]) -> None:
        """Raises `RuntimeError` if the loop has ended."""
        (self._native.call_soon_threadsafe if self._is_asyncio else self._native.run_sync_soon)(function)

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, None]], context: contextvars.Context) -> None:
        if self._is_asyncio:
            task = self._native.create_task(work(), context=context)
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
        else:
            with contextlib.suppress(RuntimeError):  # The run is ending, and an error here would crash it.
                sys.modules["trio"].lowlevel.spawn_system_task(work, context=context)

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]], context: contextvars.Context) -> T:
        """Cancellation is passed on. Once this loop has ended, langcode's own takes its work."""
        begun: Future[anyio.CancelScope] = Future()
        outcome: Future[tuple[T] | BaseException] = Future()

        async def run_there() -> None:
            if sniffio := sys.modules.get("sniffio"):  # The context may have come from another kind of loop.
                sniffio.current_async_library_cvar.set("asyncio" if self._is_asyncio else "trio")
            if begun.set_running_or_notify_cancel():
                with anyio.CancelScope() as scope:
                    begun.set_result(scope)
                    try:
                        outcome.set_result((await work(),))
                    except BaseException as error:  # Even SystemExit is for the cell, not for this loop.
                        outcome.set_result(error)

        def cancel(_: object) -> None:
            with contextlib.suppress(RuntimeError):
                self._call_soon(begun.result().cancel)

        try:
            self._call_soon(lambda: self._spawn(run_there, context))
        except RuntimeError:
            return await Loop.langcodes().run(work, context)
        try:
            with anyio.move_on_after(PATIENCE_SECONDS):
                await wait(outcome)
            if begun.cancel():
                raise RuntimeError(
                    f"The event loop that this function runs in has been blocked for {PATIENCE_SECONDS:g} s. "
                    "If a blocking langcode call in that loop is the cause, await its async form instead."
                )
            result = await wait(outcome)
        finally:
            if not outcome.done() and not begun.cancel():
                begun.add_done_callback(cancel)
        if isinstance(result, BaseException):
            raise RuntimeError(f"The function ended with {result!r}.") from result
        return result[0]
