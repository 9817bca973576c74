"""One served kernel. Its work runs in a task of its own, so that it outlives the request that began it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from typing import Literal

from starlette.exceptions import HTTPException

from langcode._durations import Duration
from langcode.agent import CodeAgent, History, RunFinished
from langcode.errors import CellTimeoutError, LangcodeError
from langcode.frontends.web import _events as events
from langcode.frontends.web._limits import WebLimits
from langcode.frontends.web._log import EventLog
from langcode.jupyter import AsyncJupyter, Checkpoint

logger = logging.getLogger("langcode.web")


class ServedSession:
    def __init__(self, jupyter: AsyncJupyter, agent: CodeAgent, limits: WebLimits) -> None:
        self.id = secrets.token_urlsafe(16)
        self.read_token = secrets.token_urlsafe(24)
        self.log = EventLog(limits.replay_bytes)
        self.checkpoints: dict[int, tuple[Checkpoint, History]] = {}
        self.streams = 0
        self.is_busy = False
        self.last_used = time.monotonic()
        self.limits = limits
        self._jupyter, self._agent = jupyter, agent
        self._numbers = itertools.count(1)
        self._work: asyncio.Task[None] | None = None

    def run_cell(self, code: str, timeout: Duration | None, stdin: str | None) -> int:
        """Gives the id of the cell's first event."""
        self._refuse_busy()
        stream = self._jupyter.stream_cell(code, timeout, stdin)

        async def work() -> events.Event:
            with contextlib.suppress(CellTimeoutError):
                async for event in stream:
                    self.log.append(event)
            result = stream.result
            duration = result.duration / timedelta(milliseconds=1)
            return events.CellFinished.model_validate(vars(result) | {"duration": duration})

        return self._begin(events.CellStarted(code=code), work)

    def ask(self, question: str, mode: Literal["run", "chat"], tests: str | None) -> int:
        """Gives the id of the question's first event."""
        self._refuse_busy()
        stream = self._agent.astream(question, tests) if mode == "run" else self._agent.astream_chat(question)

        async def work() -> events.Event:
            async with stream:
                while not isinstance(event := await anext(stream), RunFinished):
                    self.log.append(event)
                return event

        return self._begin(events.QuestionStarted(question=question, mode=mode), work)

    def _begin(self, first: events.Event, work: Callable[[], Awaitable[events.Event]]) -> int:
        async def carry_out() -> None:
            try:
                last = await work()
            except Exception as error:
                is_ours = isinstance(error, LangcodeError)
                if not is_ours:  # From the host's own model function or check, and it may hold its secrets.
                    logger.exception("A question or a cell failed.")
                message = str(error) if is_ours else "The server's log has the details."
                last = events.Failed(error=type(error).__name__, message=message)
            self._become_free()
            self.log.append(last, ends_work=True)

        self.is_busy = True
        self.log.append(first)
        self._work = asyncio.create_task(carry_out())
        return self.log.last_id

    def stop(self) -> None:
        self._agent.stop()
        self._jupyter.stop_execution()

    async def _halt(self) -> None:
        self.stop()
        if self._work is not None and not self._work.done():
            await asyncio.wait([self._work])

    async def checkpoint(self) -> int:
        if len(self.checkpoints) >= self.limits.checkpoints:
            raise HTTPException(429, f"A session may have {self.limits.checkpoints} checkpoints. Delete one.")
        with self._occupied():
            saved = await self._jupyter.checkpoint(), History(self._agent.history)
        number = next(self._numbers)
        self.checkpoints[number] = saved
        self.log.append(events.CheckpointSaved(checkpoint=number))
        return number

    async def restore(self, number: int) -> None:
        """The conversation goes back too, or the model would build on variables that are gone."""
        point, history = self._saved(number)
        with self._occupied():
            await self._jupyter.restore(point)
        self._agent.history[:] = history
        self.log.append(events.Restored(checkpoint=number))

    def release(self, number: int) -> None:
        point, _ = self._saved(number)
        point.close()
        del self.checkpoints[number]

    async def restart(self) -> None:
        await self._halt()
        with self._occupied():
            await self._jupyter.restart()
        self._agent.reset()
        self.log.append(events.Restarted())

    async def close(self, last: events.SessionClosed) -> None:
        self._agent.stop()
        await self._jupyter.aclose()
        await self._halt()
        self.log.close(last)

    def _saved(self, number: int) -> tuple[Checkpoint, History]:
        if number not in self.checkpoints:
            raise HTTPException(404, f"This session has no checkpoint {number}.")
        return self.checkpoints[number]

    @contextlib.contextmanager
    def _occupied(self) -> Iterator[None]:
        self._refuse_busy()
        self.is_busy = True
        try:
            yield
        finally:
            self._become_free()

    def _refuse_busy(self) -> None:
        if self.is_busy:
            raise HTTPException(409, "This session is busy. Wait for its work to end, or stop it.")

    def _become_free(self) -> None:
        self.is_busy, self.last_used = False, time.monotonic()
