"""Streams of an agent's events.

An agent's work is one async function that takes an `emit` callback and returns a result. `Stream` and `AsyncStream`
run such a function and let the caller iterate over what it emits.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

import anyio

from langcode._support.loops import Job, callers
from langcode.errors import UsageError

E = TypeVar("E")
R = TypeVar("R")

Emit = Callable[[E], Awaitable[None]]

_BACKLOG = 1024
"""How many events may wait for a slow reader before `emit` blocks."""


async def discard(event: object) -> None:
    """The `emit` of a caller that wants only the result."""


class _Pipe(Generic[E, R]):
    def __init__(self, work: Callable[[Emit[E]], Awaitable[R]]) -> None:
        self._work = work
        self._sender, self._receiver = anyio.create_memory_object_stream[E](_BACKLOG)
        self._error: Exception | None = None
        self._results: list[R] = []

    async def fill(self) -> None:
        with self._sender:
            try:
                self._results.append(await self._work(self._sender.send))
            except Exception as error:
                self._error = error

    async def take(self) -> list[E]:
        """Return a list of the next event. At the end, return an empty list, or raise the work's exception."""
        with contextlib.suppress(anyio.EndOfStream, anyio.ClosedResourceError):
            return [await self._receiver.receive()]
        self._receiver.close()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return []

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()

    @property
    def result(self) -> R:
        if not self._results:
            raise UsageError("The stream has no result: read it to its end first.")
        return self._results[0]


class Stream(Generic[E, R]):
    """Iterate for the events; `result` is set at the end. Closing or dropping it cancels the work."""

    def __init__(self, work: Callable[[Emit[E]], Awaitable[R]]) -> None:
        callers.refuse_blocking()
        self._pipe = pipe = _Pipe(work)
        self._job = job = Job(callers, pipe.fill)

        def abandon() -> None:
            job.cancel()
            job.future.add_done_callback(lambda _: callers.call_soon(pipe.close))

        self._abandon = weakref.finalize(self, abandon)

    @property
    def result(self) -> R:
        """What the work returned. Raises `UsageError` until the stream has been read to its end."""
        return self._pipe.result

    def close(self) -> None:
        """Cancel the work if it is still going, and wait a moment for it to clean up."""
        self._abandon()
        self._job.unwind()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> E:
        try:
            for event in callers.run(self._pipe.take):
                return event
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(Generic[E, R]):
    """Use in `async with`, and iterate for the events. The work runs in the caller's own event loop."""

    def __init__(self, work: Callable[[Emit[E]], Awaitable[R]]) -> None:
        self._work = work
        self._pipe: _Pipe[E, R] | None = None

    @property
    def result(self) -> R:
        """What the work returned. Raises `UsageError` until the stream has been read to its end."""
        return self._entered().result

    def _entered(self) -> _Pipe[E, R]:
        if self._pipe is None:
            raise UsageError("Open this stream with `async with ... as stream:` and iterate inside it.")
        return self._pipe

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> E:
        for event in await self._entered().take():
            return event
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        self._pipe = _Pipe(self._work)
        self._group = await anyio.create_task_group().__aenter__()
        self._group.start_soon(self._pipe.fill)
        return self

    async def __aexit__(self, *_: object) -> None:
        # The block's exception is not passed to the task group, which would wrap it in an ExceptionGroup.
        self._group.cancel_scope.cancel()
        try:
            await self._group.__aexit__(None, None, None)
        finally:
            self._entered().close()
