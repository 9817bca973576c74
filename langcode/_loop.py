"""The library's event-loop threads, and the bridges to them from threads, asyncio and trio.

`core` owns every kernel and never runs a user's code, so nothing can stall its readers and clocks.
`callers` runs async code, which may include a user's, for callers that have no loop of their own.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import os
import selectors
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar, cast

import anyio
import anyio.to_thread

from langcode.errors import UsageError

T = TypeVar("T")

_UNWIND_SECONDS = 5


class Job(Generic[T]):
    """An async function that runs on a loop thread, in the context variables of whoever started it."""

    def __init__(self, thread: LoopThread, function: Callable[[], Awaitable[T]]) -> None:
        self.future: Future[T] = Future()
        self._thread = thread
        self._scope: anyio.CancelScope | None = None
        self._cancelled = False
        thread.call_soon(self._start, function)

    def cancel(self) -> None:
        """Cancel from any thread. The job's shielded scopes run to their end."""
        self._thread.call_soon(self._cancel)

    def unwind(self) -> None:
        """Cancel, and give the job a moment to clean up."""
        self.cancel()
        if not self._thread.is_current:
            concurrent.futures.wait([self.future], _UNWIND_SECONDS)

    def _start(self, function: Callable[[], Awaitable[T]]) -> None:
        self._thread.spawn(self._run(function))

    def _cancel(self) -> None:
        self._cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    async def _run(self, function: Callable[[], Awaitable[T]]) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if not self._cancelled:
                    self.future.set_result(await function())
                    return
            self.future.set_exception(concurrent.futures.CancelledError())
        except BaseException as error:
            self.future.set_exception(error)


class LoopThread:
    """An asyncio loop on a daemon thread, started at first use and again in a forked child."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._inherited: list[object] = []
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """The epoll set is shared with the parent, so no clean-up in this process may touch it."""
        if self._loop is not None:
            self._selector.close()
            self._inherited += [self._loop, self._tasks]
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ident: int | None = None
        self._tasks: set[asyncio.Future[Any]] = set()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            with self._lock:
                if self._loop is None:
                    self._selector = selectors.DefaultSelector()
                    loop = asyncio.SelectorEventLoop(self._selector)
                    thread = threading.Thread(target=loop.run_forever, name=self._name, daemon=True)
                    contextvars.Context().run(thread.start)
                    self._ident, self._loop = thread.ident, loop
        return self._loop

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._ident

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Call a plain function on the loop, from any thread."""
        context = contextvars.copy_context()
        if sniffio := sys.modules.get("sniffio"):  # A caller under trio has marked its context as trio's.
            context.run(sniffio.current_async_library_cvar.set, None)
        self.loop.call_soon_threadsafe(function, *args, context=context)

    def spawn(self, work: Awaitable[T]) -> asyncio.Future[T]:
        """From the loop's own thread: start a task that is kept alive until it ends."""
        task = asyncio.ensure_future(work, loop=self.loop)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run an async function on the loop and block for its result. Ctrl-C cancels it."""
        self.refuse_blocking()
        job = Job(self, functools.partial(function, *args))
        try:
            return job.future.result()
        finally:
            if not job.future.done():
                job.unwind()

    async def arun(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run an async function on the loop and await it from any other. Cancellation is passed on."""
        if self.is_current:
            return await function(*args)
        job = Job(self, functools.partial(function, *args))
        try:
            return await wait(job.future)
        finally:
            if not job.future.done():
                job.cancel()

    def refuse_blocking(self) -> None:
        if self.is_current:
            raise UsageError(
                "A blocking langcode call was made from an async function that langcode is running, "
                "and would wait for itself. Await the call's async form instead."
            )


core = LoopThread("langcode-core")
callers = LoopThread("langcode-callers")


def waker(event: anyio.Event) -> Callable[..., None]:
    """A function that any thread may call to set an event of the current asyncio or trio loop."""
    trio = sys.modules.get("trio")
    if trio is not None and trio.lowlevel.in_trio_task():
        schedule = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        schedule = asyncio.get_running_loop().call_soon_threadsafe

    def wake(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The waiter's loop has ended.
            schedule(event.set)

    return wake


async def wait(future: Future[T]) -> T:
    """Await a thread's future under asyncio or trio."""
    if not future.done():
        done = anyio.Event()
        future.add_done_callback(waker(done))
        await done.wait()
    return future.result()


async def call_user(function: Callable[..., T | Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
    """Call a user's function: an async one in this task, a sync one in a worker thread.

    A thread cannot be interrupted, so on cancellation a sync function is left to finish alone.
    """
    call = functools.partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        value = call()
    else:
        # A limiter of its own: callers bound their concurrency, and nested calls must not wait for a slot.
        limiter = anyio.CapacityLimiter(1)
        # Boxed, since trio refuses a coroutine from a thread.
        (value,) = await anyio.to_thread.run_sync(lambda: (call(),), abandon_on_cancel=True, limiter=limiter)
    return cast(T, await value if inspect.isawaitable(value) else value)
