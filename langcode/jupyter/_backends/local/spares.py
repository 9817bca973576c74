"""Spares: things that are slow to start, started before the next session asks for them.

A sandbox (`sandbox/session_sandbox.py`) and a stock kernel on Windows or macOS (`portable/standby.py`) are both
kept ready in this way. No cell has ever run in a spare, and a session never gives one back.

Two other things are started ahead, and do not use this module:

- A template forks its next kernel ahead (`forked/templates.py`). That fork is not yet a kernel, belongs to no set
  of options, and is handed over without waiting. It is one attribute of its template, and ends with it.
- `KernelPool` (`_client/pool.py`) keeps whole sessions of any backend. Its user chooses how many, waits for
  them, and must see their errors. Here the number of spares is fixed, and a failure to start it is hidden.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import anyio

from langcode._support.loops import core
from langcode.errors import KernelError

T = TypeVar("T")

MAX_KEYS = 2
"""Spares are kept for this many keys. Beyond that, the spares of the least recently used key are closed."""


class _Spare(Generic[T]):
    """One spare, which may still be starting. The result of `started` is None if the start failed."""

    def __init__(self, start: Callable[[], Awaitable[T]], close: Callable[[T], Awaitable[None]]) -> None:
        self._close = close
        self._scope = anyio.CancelScope()
        self.started = core.spawn(self._start(start))

    async def _start(self, start: Callable[[], Awaitable[T]]) -> T | None:
        # After a failure the session makes its own attempt, and raises the error if the cause is still there.
        with self._scope, contextlib.suppress(KernelError, OSError):
            return await start()
        return None

    async def discard(self) -> None:
        """Cancel the start, or close what it has started."""
        self._scope.cancel()
        with anyio.CancelScope(shield=True):
            if (value := await self.started) is not None:
                await self._close(value)


class Spares(Generic[T]):
    """Keeps spares for each key. A key holds the options that cannot be changed after the start.

    Args:
        close: Closes a spare that no session will use.
        after_first_use: Whether to keep spares for a key that has been used only once.
        count: How many spares to keep for a key.
    """

    def __init__(
        self, close: Callable[[T], Awaitable[None]], *, after_first_use: bool, count: int = 1
    ) -> None:
        self._close, self._after_first_use, self._count = close, after_first_use, count
        self._by_key: dict[Hashable, list[_Spare[T]]] = {}
        """The keys that were used last, each with its spares. The oldest come first."""

    async def take(self, key: Hashable, is_usable: Callable[[T], bool]) -> T | None:
        """Return a spare for the key once it has started, or None if there is no usable one. The caller closes it."""
        while spares := self._by_key.get(key):
            spare = spares.pop(0)
            try:
                value = await asyncio.shield(spare.started)
                if value is not None and is_usable(value):
                    return value
            except BaseException:
                await spare.discard()
                raise
            core.spawn(spare.discard())
        return None

    def prepare(self, key: Hashable, start: Callable[[], Awaitable[T]]) -> None:
        """Note that a session has used this key, and begin to start spares for the next sessions."""
        is_wanted = self._after_first_use or key in self._by_key
        spares = self._by_key[key] = self._by_key.pop(key, [])
        while is_wanted and len(spares) < self._count:
            spares.append(_Spare(start, self._close))
        if len(self._by_key) > MAX_KEYS:
            for spare in self._by_key.pop(next(iter(self._by_key))):
                core.spawn(spare.discard())
