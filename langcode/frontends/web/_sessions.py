"""The open sessions: how many there may be, and when they end."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Literal

from starlette.exceptions import HTTPException

from langcode._durations import to_seconds
from langcode.agent import CodeAgent
from langcode.frontends.web._events import SessionClosed
from langcode.frontends.web._limits import WebLimits
from langcode.frontends.web._session import ServedSession
from langcode.jupyter import AsyncJupyter, KernelPool


class Sessions:
    """It needs no lifespan, since an app that is mounted in another gets none."""

    def __init__(
        self, pool: KernelPool, make_agent: Callable[[AsyncJupyter], CodeAgent], limits: WebLimits
    ) -> None:
        self._pool, self._make_agent, self._limits = pool, make_agent, limits
        self._idle_seconds = to_seconds(limits.idle) or math.inf
        self._open: dict[str, tuple[ServedSession, contextlib.AsyncExitStack]] = {}
        self._count = 0
        """With those that are still starting or closing."""
        self._watchers: set[asyncio.Task[None]] = set()

    async def open(self) -> ServedSession:
        if self._count >= self._limits.sessions:
            raise HTTPException(
                429, f"The server has its limit of {self._limits.sessions} sessions. Close one."
            )
        async with contextlib.AsyncExitStack() as undo:
            self._count += 1
            undo.callback(self._count_out)
            jupyter = await undo.enter_async_context(self._pool.acquire())
            session = ServedSession(jupyter, self._make_agent(jupyter), self._limits)
            watcher = asyncio.create_task(self._close_when_idle(session))
            self._watchers.add(watcher)
            watcher.add_done_callback(self._watchers.discard)
            undo.callback(watcher.cancel)
            self._open[session.id] = session, undo.pop_all()
        return session

    def find(self, session_id: str) -> ServedSession | None:
        return self._open[session_id][0] if session_id in self._open else None

    async def close(self, session: ServedSession, reason: Literal["requested", "idle", "shutdown"]) -> None:
        if session.id in self._open:
            _, undo = self._open.pop(session.id)
            async with undo:
                await session.close(SessionClosed(reason=reason))

    async def close_all(self) -> None:
        await asyncio.gather(*(self.close(session, "shutdown") for session, _ in list(self._open.values())))

    def _count_out(self) -> None:
        self._count -= 1

    async def _close_when_idle(self, session: ServedSession) -> None:
        while (idle := 0 if session.is_busy else time.monotonic() - session.last_used) < self._idle_seconds:
            await asyncio.sleep(self._idle_seconds - idle)
        await asyncio.shield(self.close(session, "idle"))  # Closing cancels this task.
