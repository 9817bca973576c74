"""`KernelPool`: sessions that are started ahead of need, and used once each.

`_backends/local/spares.py` explains how this differs from the spares that the backends keep by themselves.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections import deque
from typing import Any, Self

import anyio

from langcode._support.arguments import check_count
from langcode._support.loops import core
from langcode.errors import LangcodeError, SessionClosedError, UsageError
from langcode.jupyter._client.sessions import AsyncJupyter, Jupyter

_REFILL_SECONDS = 0.02
"""How long to wait before replacing a session that was taken, so that the start does not slow its first cell."""


class _PooledJupyter(AsyncJupyter):
    """A session whose default working folder is a temporary one, and not the host's."""

    _private_cwd = True


class KernelPool:
    """Keeps `size` kernels ready. Each is used once, and by default works in its own temporary folder.

    The pool is a context manager, sync or async. Entering it waits until the first kernels are ready.

    A pool is pickled as its arguments, and so is loaded as a new pool. Pickling raises `TypeError` if it has `environ`
    or a `url`, which may hold secrets.

    Args:
        size: How many kernels to keep ready.
        max_active: How many kernels can be in use at a time. Beyond that, `acquire` waits. None means no limit.
        options: The arguments for `Jupyter.local`, or for `Jupyter.remote` if they include `url`. With `notebook`, each
            session attaches to that notebook's kernel instead of starting one.

    Raises:
        UsageError: If an argument is not valid.
    """

    def __init__(self, size: int = 4, max_active: int | None = None, **options: Any) -> None:
        check_count("size", size, 0)
        if max_active is not None:
            check_count("max_active", max_active)
        if options.get("kernel_id") is not None:
            raise UsageError("A pool starts a fresh kernel each time, so it cannot take kernel_id.")
        self._size, self._max_active, self._options = size, max_active, options
        self._slots = asyncio.Semaphore(max_active or 2**62)
        self._spares: deque[tuple[AsyncJupyter, asyncio.Future[None]]] = deque()
        """The sessions that are not taken yet, each with the task that starts its kernel."""
        self._active: set[AsyncJupyter] = set()
        self._is_closed = False
        self._pid = os.getpid()
        self._new_session()  # This checks the options now. It starts nothing.
        core.call_soon(self._refill)

    def acquire(self) -> Lease:
        """Return a context manager that takes a fresh session, and closes it when its block ends.

        `with` gives a `Jupyter`, and `async with` an `AsyncJupyter`. Either raises `SessionClosedError` if the
        pool is closed, and `KernelError` if no kernel can be started.
        """
        if os.getpid() != self._pid:
            raise SessionClosedError("This pool belongs to the process that this one was forked from.")
        return Lease(self)

    def close(self) -> None:
        """Close every kernel, including those in use."""
        if os.getpid() == self._pid:
            core.run(self._close)

    async def aclose(self) -> None:
        """Close every kernel, including those in use. This works under asyncio and trio."""
        if os.getpid() == self._pid:
            await core.finish(self._close)

    def __enter__(self) -> Self:
        core.run(self._wait_until_ready)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await core.arun(self._wait_until_ready)
        except BaseException:
            core.start_task(self._close)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __reduce__(self) -> tuple[Any, ...]:
        for name in ("environ", "url"):
            if self._options.get(name):
                raise TypeError(
                    f"A pool with {name}= cannot be pickled or copied, since its options may hold secrets."
                )
        return functools.partial(type(self), self._size, self._max_active, **self._options), ()

    def _new_session(self) -> AsyncJupyter:
        return (_PooledJupyter.remote if "url" in self._options else _PooledJupyter.local)(**self._options)

    def _add_spare(self) -> None:
        jupyter = self._new_session()
        started = core.spawn(jupyter._start())
        # `_take` raises any error. Reading it here keeps asyncio from logging it if the session is never taken.
        started.add_done_callback(lambda task: task.exception())
        self._spares.append((jupyter, started))

    def _refill(self) -> None:
        with contextlib.suppress(LangcodeError):  # The next `acquire` gets the same error, and raises it.
            while len(self._spares) < self._size and not self._is_closed:
                self._add_spare()

    async def _wait_until_ready(self) -> None:
        try:
            for _, started in list(self._spares):
                await asyncio.shield(started)
        except BaseException:
            await self._close()
            raise

    async def _take(self) -> AsyncJupyter:
        await self._slots.acquire()
        jupyter = None
        try:
            if self._is_closed:
                raise SessionClosedError("This pool is closed.")
            self._drop_failed_spares()
            if not self._spares:
                self._add_spare()
            jupyter, started = self._spares.popleft()
            self._active.add(jupyter)
            core.loop.call_later(_REFILL_SECONDS if self._spares else 0, self._refill)
            await asyncio.shield(started)
        except BaseException:
            await self._give_back(jupyter)
            raise
        return jupyter

    def _drop_failed_spares(self) -> None:
        """The cause of an earlier failure may have passed, so it must not be what a later `acquire` raises."""
        for jupyter, started in list(self._spares):
            if started.done() and started.exception() is not None:
                self._spares.remove((jupyter, started))
                self._active.add(jupyter)  # So that closing the pool waits for it.
                core.start_task(functools.partial(self._end_session, jupyter))

    async def _end_session(self, jupyter: AsyncJupyter) -> None:
        await jupyter.aclose()
        self._active.discard(jupyter)

    async def _give_back(self, jupyter: AsyncJupyter | None) -> None:
        if jupyter is not None:
            await self._end_session(jupyter)
        self._slots.release()

    async def _close(self) -> None:
        self._is_closed = True
        sessions = [*self._active, *(jupyter for jupyter, _ in self._spares)]
        self._spares.clear()
        self._slots.release()  # This wakes one waiting `acquire`, which fails and so wakes the next.
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(jupyter.aclose() for jupyter in sessions))


class Lease:
    """The context manager that `KernelPool.acquire` returns. It can be entered once, with `with` or `async with`."""

    def __init__(self, pool: KernelPool) -> None:
        self._pool = pool
        self._taken: AsyncJupyter | None = None
        self._has_ended = False

    async def _begin(self) -> AsyncJupyter:
        if self._taken is not None or self._has_ended:
            raise UsageError(
                "The result of acquire() can be used only once. Call acquire() again for each kernel."
            )
        self._taken = jupyter = await self._pool._take()
        if self._has_ended:  # The caller was cancelled during the wait.
            await self._end()
        return jupyter

    async def _end(self) -> None:
        jupyter, self._taken, self._has_ended = self._taken, None, True
        if jupyter is not None:
            await self._pool._give_back(jupyter)

    def _abandon(self) -> None:
        """End the lease in the background after the caller was cancelled, in case a session was already taken."""
        core.start_task(self._end)

    def __enter__(self) -> Jupyter:
        try:
            jupyter = core.run(self._begin)
        except BaseException:
            self._abandon()
            raise
        return Jupyter._sharing(jupyter)

    def __exit__(self, *_: object) -> None:
        try:
            core.run(self._end)
        except BaseException:  # Ctrl-C cancels `_end`, perhaps before it has begun.
            self._abandon()
            raise

    async def __aenter__(self) -> AsyncJupyter:
        try:
            jupyter = await core.arun(self._begin)
        except BaseException:
            self._abandon()
            raise
        return AsyncJupyter._sharing(jupyter)

    async def __aexit__(self, *_: object) -> None:
        await core.finish(self._end)
