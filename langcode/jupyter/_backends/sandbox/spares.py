"""Sandboxes that are made before they are asked for, since bubblewrap and three forks take longer than a kernel does.

Only a sandbox with no folders of the user's can be made ahead, and one is made only for options that have been
used twice. Nothing runs in it until a session has taken it, and no session ever gives one back.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Hashable

from langcode._support.loops import core
from langcode.errors import KernelError
from langcode.jupyter._backends.forked.templates import SPARE_DELAY_SECONDS, Templates
from langcode.jupyter._backends.local.process import remove_folder
from langcode.jupyter._backends.sandbox.running import RunningSandbox

MAX_SPARES = 2

Spare = asyncio.Future[RunningSandbox | None]


class Spares:
    """At most one for each of the options that were used last."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Spare | None] = {}

    async def take(self, options: Hashable, environment: dict[str, str]) -> RunningSandbox | None:
        """Return a sandbox that has started, with a private working folder that is now the caller's to remove."""
        spare = self._kept.get(options)
        if spare is None:
            return None
        self._kept[options], running = None, None
        try:
            if (found := await asyncio.shield(spare)) is not None and found.take_environment(environment):
                running = found
        finally:
            if running is None:
                core.spawn(_discard(spare))
        return running

    def prepare(self, options: Hashable, start: Callable[[], Awaitable[RunningSandbox]]) -> None:
        """Note that these options have been used, and make a spare if they have been before."""
        was_used = options in self._kept
        spare = self._kept.pop(options, None)
        self._kept[options] = core.spawn(_make(start)) if was_used and spare is None else spare
        if len(self._kept) > MAX_SPARES and (oldest := self._kept.pop(next(iter(self._kept)))) is not None:
            core.spawn(_discard(oldest))


_spares: weakref.WeakKeyDictionary[Templates, Spares] = weakref.WeakKeyDictionary()


def spares_of(host: Templates) -> Spares:
    """Return the spares under the host's present supervisor."""
    return _spares.setdefault(host, Spares())


async def _make(start: Callable[[], Awaitable[RunningSandbox]]) -> RunningSandbox | None:
    await asyncio.sleep(SPARE_DELAY_SECONDS)
    try:
        running = await start()
    except (KernelError, OSError):  # The next session makes its own, and meets the error then.
        return None
    if running.warm is not None:
        running.warm.prepare_spare(running.supervisor)
    return running


async def _discard(spare: Spare) -> None:
    if (running := await spare) is not None:
        await running.close()
        if running.cwd in running.writable:
            await remove_folder(running.cwd)
