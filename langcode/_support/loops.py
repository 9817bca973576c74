"""Running an async function on an event loop, from any thread or from another loop.

The library has two threads with event loops:

- `core` reads from every kernel and runs the timeouts. It never runs a user's code, which could block it.
- `callers` runs async code for blocking calls such as `CodeAgent.run`. That code may include a user's functions.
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
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar, cast

import anyio
import anyio.to_thread

from langcode._support.clear_errors import naming_shortage
from langcode.errors import UsageError

T = TypeVar("T")

_UNWIND_SECONDS = 5
WAIT_SECONDS = 0.1 if sys.platform == "win32" else 3600
"""The longest that a thread blocks at a time. It is short on Windows, where Ctrl-C cannot interrupt such a wait."""


class Job(Generic[T]):
    """An async function that runs on a `Loop`, in the context variables of whoever started it.

    `future` gets its result or its exception. Creating a job raises `RuntimeError` if the loop has ended.
    """

    def __init__(self, loop: Loop, function: Callable[[], Awaitable[T]]) -> None:
        self.future: Future[T] = Future()
        self._loop = loop
        self._scope: Future[anyio.CancelScope] = Future()
        loop.start_task(functools.partial(self._run, function))

    def withdraw(self) -> bool:
        """Keep the function from starting. Returns False if it has started already."""
        return self._scope.cancel()

    def cancel(self) -> None:
        """Cancel from any thread. The job's shielded scopes run to their end."""
        if not self.withdraw():
            self._scope.add_done_callback(self._cancel_scope)

    def unwind(self) -> None:
        """Cancel, and block for a moment while the job cleans up."""
        self.cancel()
        if not self._loop.is_current:
            concurrent.futures.wait([self.future], _UNWIND_SECONDS)

    def _cancel_scope(self, scope: Future[anyio.CancelScope]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended, and the job with it.
            self._loop.call_soon(scope.result().cancel)

    async def _run(self, function: Callable[[], Awaitable[T]]) -> None:
        try:
            if self._scope.set_running_or_notify_cancel():
                with anyio.CancelScope() as scope:
                    self._scope.set_result(scope)
                    self.future.set_result(await function())
                    return
            self.future.set_exception(concurrent.futures.CancelledError())
        except BaseException as error:  # Even SystemExit goes to the caller, and must not end this loop.
            self.future.set_exception(error)


class Loop:
    """A handle through which other threads can run code in an asyncio or trio event loop."""

    def __init__(self, native: Any, thread_id: int | None) -> None:
        self._native, self._thread_id = native, thread_id
        self._tasks: set[asyncio.Future[Any]] = set()

    @staticmethod
    def current() -> Loop:
        """The loop that the calling task runs in."""
        trio = sys.modules.get("trio")
        if trio is not None and trio.lowlevel.in_trio_task():
            return Loop(trio.lowlevel.current_trio_token(), threading.get_ident())
        return Loop(asyncio.get_running_loop(), threading.get_ident())

    @property
    def is_current(self) -> bool:
        """Whether the caller is in this loop's thread."""
        return threading.get_ident() == self._thread_id

    def _started(self) -> Any:
        return self._native

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Call a plain function on the loop, from any thread. Raises `RuntimeError` if the loop has ended."""
        native, context = self._started(), contextvars.copy_context()
        # The caller's context may say "trio" although this loop is asyncio's, or the reverse.
        if sniffio := sys.modules.get("sniffio"):
            context.run(sniffio.current_async_library_cvar.set, None)
        if isinstance(native, asyncio.AbstractEventLoop):
            native.call_soon_threadsafe(function, *args, context=context)
        else:
            native.run_sync_soon(context.run, function, *args)

    def start_task(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start an async function on the loop, from any thread, and do not wait for it."""
        self.call_soon(self._start_task, function)

    def _start_task(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if isinstance(self._native, asyncio.AbstractEventLoop):
            self.spawn(function())
        else:
            # Trio is shutting down, and an error here would crash it.
            with contextlib.suppress(RuntimeError):
                sys.modules["trio"].lowlevel.spawn_system_task(function, context=contextvars.copy_context())

    def spawn(self, work: Awaitable[T]) -> asyncio.Future[T]:
        """Start a task, and keep a reference to it until it ends. Call this in the thread of an asyncio loop."""
        task = asyncio.ensure_future(work, loop=self._started())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def run(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Run an async function on the loop and block for its result. Ctrl-C cancels it."""
        self.refuse_blocking()
        job = Job(self, functools.partial(function, *args))
        try:
            while not job.future.done():
                with contextlib.suppress(TimeoutError):
                    job.future.exception(WAIT_SECONDS)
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

    async def finish(self, function: Callable[[], Awaitable[T]]) -> T:
        """Like `arun`, but the function runs to its end even if the caller is cancelled. Use it for cleaning up.

        An anyio shield is not enough, since asyncio's own `Task.cancel` passes through it.
        """
        job = Job(self, function)
        with anyio.CancelScope(shield=True):
            await wait(job.future)
        return job.future.result()

    def refuse_blocking(self) -> None:
        """Raise `UsageError` in the loop's own thread, where blocking for the loop would never end."""
        if self.is_current:
            raise UsageError(
                "A blocking langcode call was made from an async function that langcode is running, "
                "and would wait for itself. Await the call's async form instead."
            )


class LoopThread(Loop):
    """An asyncio loop on a daemon thread, started at first use and again in a forked child."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._inherited: list[object] = []
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """Start afresh in a forked child. The old loop is kept from the garbage collector, since its epoll set is
        the parent's too.
        """
        if self._native is not None:
            self._selector.close()
            self._inherited += [self._native, self._tasks]
        self._reset()

    def _reset(self) -> None:
        super().__init__(None, None)
        self._starting = threading.Lock()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The asyncio loop itself."""
        return self._started()

    @contextlib.contextmanager
    def without_thread(self) -> Iterator[None]:
        """Within the block, use the caller's asyncio loop and start no thread, unless one has been started already.

        A thread that stayed in a kernel would keep that kernel from ever being forked again.
        """
        with self._starting:
            is_borrowed = self._native is None
            if is_borrowed:
                self._thread_id, self._native = threading.get_ident(), asyncio.get_running_loop()
        try:
            yield
        finally:
            if is_borrowed:
                self._reset()

    def _started(self) -> asyncio.AbstractEventLoop:
        if self._native is None:
            with self._starting, naming_shortage():
                if self._native is None:
                    self._selector = selectors.DefaultSelector()
                    loop = asyncio.SelectorEventLoop(self._selector)
                    thread = threading.Thread(target=loop.run_forever, name=self._name, daemon=True)
                    contextvars.Context().run(thread.start)
                    self._thread_id, self._native = thread.ident, loop
        started: asyncio.AbstractEventLoop = self._native
        return started


core = LoopThread("langcode-core")
callers = LoopThread("langcode-callers")


def waker(event: anyio.Event) -> Callable[..., None]:
    """A function that any thread may call to set an event of the current asyncio or trio loop."""
    loop = Loop.current()

    def wake(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The waiter's loop has ended.
            loop.call_soon(event.set)

    return wake


async def wait(future: Future[T]) -> T:
    """Await a thread's future under asyncio or trio."""
    if not future.done():
        done = anyio.Event()
        future.add_done_callback(waker(done))
        await done.wait()
    return future.result()


def is_async(function: Any) -> bool:
    """Whether calling this gives a coroutine, also through a partial, a decorator or `__call__`."""
    while isinstance(function, functools.partial):
        function = function.func
    forms = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, forms))


async def call_user(function: Callable[..., T | Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
    """Call a user's function: an async one in this task, a sync one in a worker thread.

    A thread cannot be interrupted, so on cancellation a sync function is left to finish alone.
    """
    call = functools.partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        value = call()
    else:
        # Avoid anyio's shared limit on threads: with nested calls, waiting for a free slot could deadlock.
        limiter = anyio.CapacityLimiter(1)
        # The value is put in a tuple, since trio refuses a coroutine as a thread's result.
        (value,) = await anyio.to_thread.run_sync(lambda: (call(),), abandon_on_cancel=True, limiter=limiter)
    return cast(T, await value if inspect.isawaitable(value) else value)
