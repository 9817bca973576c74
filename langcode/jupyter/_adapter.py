"""`ExecutorAdapter`: one async interface over any `Executor`. The agents reach a kernel only through it.

It uses the optional methods that an executor has (see `_executor.py`), and emulates the others where it can. For
example, without `evaluate` it runs a cell that prints the value.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import math
import threading
import uuid
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar, cast

import anyio
from aiologic import Lock

from langcode._support.arguments import from_seconds
from langcode._support.kernel_calls import KernelCall, QuickCalls, kernel_side
from langcode._support.loops import Loop, call_user, is_async
from langcode._support.records import now
from langcode._support.text import clip
from langcode.errors import CellTimeoutError, CheckpointError, EvaluationError, NoAnswerError, UsageTypeError
from langcode.jupyter._changes import Changes
from langcode.jupyter._client.checkpoint import Checkpoint
from langcode.jupyter._client.handle import Handle
from langcode.jupyter._executor import Executor, Queueing
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult
from langcode.jupyter._session.query import QUERY_SECONDS
from langcode.jupyter._session.session import Session
from langcode.jupyter._session.transcript import RESEEDED, TranscriptEntry
from langcode.jupyter._snapshot import changes_since, take_snapshot

__all__ = ["ExecutorAdapter", "OnEvent", "TranscriptEntry", "release", "release_soon"]

T = TypeVar("T")

OnEvent = Callable[[ExecutionEvent], Awaitable[object]]

_STOP_SECONDS = 5
_QUOTED_CHARS = 2_000

_PRINT_VALUE = """
import json
try:
    answer = json.dumps({"value": eval(expression, namespace)})
except Exception as error:
    answer = json.dumps({"name": type(error).__name__, "message": str(error)})
print(mark[::-1] + answer + mark[::-1])
"""


class _ExecutorLocks:
    """Makes the adapters of one executor take turns, since an executor need not be safe for concurrent use."""

    def __init__(self) -> None:
        self.tasks = Lock()
        self.threads = threading.Lock()
        """Held during a sync call, which goes on in its thread even if its caller is cancelled."""


_locks: weakref.WeakValueDictionary[int, _ExecutorLocks] = weakref.WeakValueDictionary()


class ExecutorAdapter:
    """Wraps a sync or async executor.

    Timeouts are in seconds here. Infinity means no limit, and None means the executor's default.

    Raises `UsageTypeError` if the object has no `run_cell`.
    """

    def __init__(self, executor: Executor) -> None:
        if isinstance(executor, type) or not callable(getattr(executor, "run_cell", None)):
            raise UsageTypeError(
                f"jupyter must be a session, or another object with run_cell(code, timeout), not {executor!r:.80}."
            )
        self.executor = executor
        self._queues_callers = "as_async" in vars(type(executor))
        """Whether it follows the `Queueing` protocol.

        An inherited `as_async` does not count, since its result would skip the methods that a subclass overrides.
        """
        self._target: Any = cast(Queueing, executor).as_async() if self._queues_callers else executor
        self._locks = _locks.setdefault(id(executor), _ExecutorLocks())
        self._lock = None if self._queues_callers else self._locks.tasks

    def has(self, method: str) -> bool:
        """Whether the executor has this optional method."""
        return callable(getattr(self._target, method, None))

    def check_usable(self) -> None:
        """Raise if the session is closed, or if a call from here would wait for the cell that made it."""
        if self.has("check_usable"):
            self._target.check_usable()

    async def invoke(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the executor's methods, in turn with its other callers."""
        async with self._turn():
            return await self._call(getattr(self._target, method), *args, **kwargs)

    async def run_cell(
        self, code: str, seconds: float | None = None, on_event: OnEvent | None = None
    ) -> ExecutionResult:
        """Run a cell, and pass its output to `on_event`. A timeout is a result. Cancelling stops the cell."""
        timeout, streams = self._timeout(seconds), on_event is not None and self.has("stream_cell")
        async with self._turn():
            try:
                if on_event is not None and streams:
                    result = await self._stream(code, timeout, on_event)
                else:
                    result = await self._call(self._target.run_cell, code, timeout=timeout)
            except CellTimeoutError as error:
                result = error.result
            except TimeoutError:
                result = ExecutionResult(status="timeout", text="The cell timed out.")
            except anyio.get_cancelled_exc_class():
                await self._stop()
                raise
        if not isinstance(result, ExecutionResult):
            name = type(self.executor).__name__
            raise UsageTypeError(f"{name}.run_cell must return an ExecutionResult, not {result!r:.80}.")
        if on_event is not None and not streams:
            for event in result.events:
                await on_event(event)
            if result.text and not result.events:
                await on_event(
                    ExecutionEvent("stream", "console", "output", result.text, "stdout", time=now())
                )
        return result

    async def evaluate(self, expression: str, seconds: float | None = None) -> Any:
        """The value of an expression, as JSON data. Raises `EvaluationError` or `NoAnswerError`."""
        if self.has("evaluate"):
            return await self.invoke("evaluate", expression, timeout=self._timeout(seconds))
        # The marker is printed reversed, so that an executor's echo of the code is not mistaken for it.
        mark = uuid.uuid4().hex
        scope = f"{{'namespace': b.globals(), 'expression': {expression!r}, 'mark': {mark!r}}}"
        result = await self.run_cell(
            f"(lambda b: b.exec({_PRINT_VALUE!r}, {scope}))(__import__('builtins'))", seconds
        )
        for output in (result.stdout, result.text):
            if len(parts := output.split(mark[::-1])) == 3:
                with contextlib.suppress(ValueError):  # The executor has cut the output short.
                    if "value" in (answer := json.loads(parts[1])):
                        return answer["value"]
                    raise EvaluationError(answer["name"], answer["message"])
        reason = (
            clip(result.text, _QUOTED_CHARS) if result.error else "Its printed answer did not arrive whole."
        )
        raise NoAnswerError(reason, result.status == "timeout", result.state_lost or result.status == "died")

    async def call(self, call: KernelCall[T], seconds: float | None = QUERY_SECONDS) -> T:
        """Call a kernel-side function. Raises as `evaluate` does."""
        return await call.run(lambda expression: self.evaluate(expression, seconds))

    @contextlib.asynccontextmanager
    async def hold(self, seconds: float | None = None) -> AsyncIterator[ExecutorAdapter]:
        """Reserve the executor for the block. Calls through the adapter that this yields go ahead, and all others
        wait.

        `seconds` becomes the default timeout of the session that `for_function` returns.
        """
        async with self._turn(), contextlib.AsyncExitStack() as stack:
            if self.has("hold"):
                holding = self._target.hold(**self._accepted("hold", timeout=self._timeout(seconds)))
                yield ExecutorAdapter(await self._enter(stack, holding))
            else:
                held = copy.copy(self)
                held._lock = Lock()
                yield held

    async def checkpoint(self, *, files: bool | None = None, provisional: bool = False) -> Any:
        """Take a checkpoint, which need not be exact. Raises `CheckpointError` if the executor cannot.

        Args:
            files: Whether to cover files. Default: the executor's `attempts_cover_files`, or else yes.
            provisional: If the host is killed before the checkpoint is released, undo the cells' writes.
        """
        for method in ("checkpoint", "restore"):
            if not self.has(method):
                raise CheckpointError(f"The executor {type(self.executor).__name__} has no {method}().")
        if files is None:
            files = getattr(self._target, "attempts_cover_files", True)
        options = self._accepted("checkpoint", exact=False, files=files, provisional=provisional)
        return await self.invoke("checkpoint", **options)

    async def restore(self, point: Any) -> Any:
        """Go back to what `checkpoint` returned, and pass on the executor's report, if it gives one."""
        return await self.invoke("restore", point)

    async def reseed(self, seed: int) -> None:
        """Seed `random`, NumPy and PyTorch in the kernel."""
        await self.call(KernelCall(kernel_side.shell.seeding.reseed, seed))
        await self.record(RESEEDED)

    @property
    def transcript_id(self) -> str | None:
        """An id that a session shares with its forks. None for other executors, which keep no transcript."""
        return self._target._session.transcript.spool.id if isinstance(self._target, Handle) else None

    async def live_entries(self) -> tuple[TranscriptEntry, ...]:
        """Return what a session's transcript has of all that is still in the kernel. This asks the kernel nothing."""
        return await self._target._arun(Session.live_entries) if isinstance(self._target, Handle) else ()

    async def record(self, entry: TranscriptEntry) -> None:
        """Add an entry to the transcript, if the executor keeps one."""

        async def add(session: Session) -> None:
            session.record(entry)

        if isinstance(self._target, Handle):
            await self._target._arun(add)

    async def snapshot(self, point: object = None, code: str = "", quick: QuickCalls | None = None) -> Any:
        """Note the state before `code` runs, for `changes`. Files count too if the checkpoint `point` covers them.

        The `quick` calls go along, unless the executor has a `take_snapshot` that cannot carry them.
        """
        if self._compares:
            return await self.invoke(
                "take_snapshot", code, point, **self._accepted("take_snapshot", along=quick)
            )
        return await take_snapshot(functools.partial((quick or QuickCalls()).call, self.call), code)

    async def changes(self, snapshot: Any, quick: QuickCalls | None = None) -> Changes:
        """What has changed since the snapshot. Whatever cannot be looked at is named in its `unknown`."""
        if self._compares:
            along = self._accepted("changes_since", along=quick)
            return cast(Changes, await self.invoke("changes_since", snapshot, **along))
        return await changes_since(snapshot, functools.partial((quick or QuickCalls()).call, self.call))

    def carries_calls(self, method: str) -> bool:
        """Whether the executor's method takes quick calls, as its parameter `along`."""
        return bool(self._accepted(method, along=None))

    @property
    def _compares(self) -> bool:
        return self.has("take_snapshot") and self.has("changes_since")

    async def aclose(self) -> None:
        """Close the executor. Only its owner does this."""
        await release(self._target)

    async def call_while_held(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Call a user's function during a hold. It can use the executor without waiting for that hold to end."""
        with self._target.lend() if self.has("lend") else contextlib.nullcontext():
            return await call_user(function, *args)

    def for_function(self, function: Callable[..., Any]) -> Any:
        """Return the executor to give to a user's check or scorer: with async methods if that function is async."""
        if self._queues_callers:
            return self._target if is_async(function) else self._target.as_sync()
        if is_async(function) == is_async(self._target.run_cell):
            return self._target
        return _Converted(self._target, None if is_async(function) else Loop.current())

    def _turn(self) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext() if self._lock is None else self._lock

    def _timeout(self, seconds: float | None) -> Any:
        if seconds is None or self._queues_callers:
            return seconds and from_seconds(seconds)
        return None if math.isinf(seconds) else seconds * 1000

    def _accepted(self, method: str, **options: Any) -> dict[str, Any]:
        """Return those of the options that the executor's method has a parameter for."""
        parameters = inspect.signature(getattr(self._target, method)).parameters
        return {name: value for name, value in options.items() if name in parameters}

    async def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_async(function):
            return await function(*args, **kwargs)

        def alone() -> Any:
            with self._locks.threads:
                return function(*args, **kwargs)

        return await call_user(alone)

    async def _enter(self, stack: contextlib.AsyncExitStack, manager: Any) -> Any:
        """Enter a sync or an async context manager."""
        if hasattr(manager, "__aenter__"):
            return await stack.enter_async_context(manager)

        async def leave() -> None:
            with anyio.CancelScope(shield=True):
                await call_user(manager.__exit__, None, None, None)

        value = await self._call(manager.__enter__)
        stack.push_async_callback(leave)
        return value

    async def _stream(self, code: str, timeout: Any, on_event: OnEvent) -> Any:
        start = functools.partial(self._target.stream_cell, code, timeout=timeout)
        async with contextlib.AsyncExitStack() as stack:
            stream = await self._enter(stack, await self._call(start) if is_async(start) else start())
            if hasattr(stream, "__aiter__"):
                async for event in stream:
                    await on_event(event)
            else:
                events = iter(stream)
                while (event := await self._call(next, events, None)) is not None:
                    await on_event(event)
        return stream.result

    async def _stop(self) -> None:
        """Ask the executor to stop the cell of a cancelled caller, unless it does that by itself."""
        if not self._queues_callers and self.has("stop_execution"):
            with anyio.move_on_after(_STOP_SECONDS, shield=True):
                await call_user(self._target.stop_execution)


async def release(resource: Any) -> None:
    """Close a checkpoint or an executor, if it can be closed, even while the caller is being cancelled."""
    if close := getattr(resource, "aclose", None) or getattr(resource, "close", None):
        with anyio.CancelScope(shield=True):
            await call_user(close)


async def release_soon(point: Any) -> None:
    """Close a checkpoint like `release`, but do not wait for the process of a session's fork to end."""
    if isinstance(point, Checkpoint) and point.exact:
        await point._release_files()
        point.close()
    else:
        await release(point)


class _Converted:
    """Makes a sync executor's methods awaitable. Given a `loop`, it makes an async executor's methods blocking
    instead.
    """

    def __init__(self, executor: Any, loop: Loop | None) -> None:
        self._executor, self._loop = executor, loop

    def __getattr__(self, name: str) -> Any:
        member, loop = getattr(self._executor, name), self._loop
        if not callable(member):
            return member
        if loop is None:
            return functools.partial(call_user, member)
        return lambda *args, **kwargs: loop.run(functools.partial(call_user, member, *args, **kwargs))
