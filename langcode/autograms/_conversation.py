"""One conversation while it is in memory: its state, its kernel, and the running of a turn."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio

from langcode._support.loops import Job, Loop, call_user, callers, is_async, wait
from langcode._support.streams import Emit, discard
from langcode._support.tracing import trace_run
from langcode.autograms._memory.json import load, save
from langcode.autograms._memory.undo import StateBeforeTurn
from langcode.autograms._program.program import Program
from langcode.autograms._runtime.actions import Environment
from langcode.autograms._runtime.interpreter import NodeRunner
from langcode.autograms._runtime.state import ConversationState
from langcode.errors import UsageError
from langcode.models import Model

if TYPE_CHECKING:
    from langcode.jupyter import Executor
    from langcode.jupyter._adapter import ExecutorAdapter

    Kernels = Executor | Callable[[], Executor | Awaitable[Executor]]

T = TypeVar("T")

_UNWIND_SECONDS = 5


class LiveConversation:
    """What a `MemoryObject` holds."""

    def __init__(self, state: ConversationState) -> None:
        self.state = state
        self.kernels: Kernels | None = None
        """The `jupyter` argument of the autogram that is serving this conversation."""
        self._lock = threading.Lock()
        self._own_kernel: ExecutorAdapter | None = None
        self._close_kernel: Callable[[], object] | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        # Waiting could deadlock, as the turn under way may need this thread's event loop.
        if not self._lock.acquire(blocking=False):
            raise UsageError("This conversation is in the middle of a turn. Wait for that turn to end.")
        try:
            yield
        finally:
            self._lock.release()

    async def kernel(self) -> ExecutorAdapter:
        """The shared kernel, or else this conversation's own, which is opened at first use."""
        from langcode.jupyter import Jupyter
        from langcode.jupyter._adapter import ExecutorAdapter

        source: Any = Jupyter.local if self.kernels is None else self.kernels
        if not callable(source) or (hasattr(source, "run_cell") and not isinstance(source, type)):
            return ExecutorAdapter(source)
        if self._own_kernel is None:
            with anyio.CancelScope(shield=True):  # Or nothing would close what was opened.
                opened: Any = await call_user(source)
            self._own_kernel = ExecutorAdapter(opened)
            self._close_kernel = weakref.finalize(self, _close, opened, Loop.current())
        return self._own_kernel

    def close(self) -> None:
        close, self._close_kernel, self._own_kernel = self._close_kernel, None, None
        if close is not None:
            close()


def _close(executor: object, loop: Loop) -> None:
    """An async executor is closed in the background, on the loop that opened it if that still runs."""
    from langcode.jupyter._adapter import release

    close = getattr(executor, "close", None)
    if close is not None and not is_async(close):
        close()
        return
    try:
        Job(loop, functools.partial(release, executor))
    except RuntimeError:
        Job(callers, functools.partial(release, executor))


class Transaction(Generic[T]):
    """One turn, or other piece of work on a conversation: all of it happens, or none.

    An autogram's own Python blocks, so the work does too. For an async caller it runs in a thread, and hands
    each call of a model or a kernel back to the caller's loop.

    Args:
        names: What the program gets as `self` and `memory_object`, if its settings allow.
        is_new: Whether the conversation begins here, and so has nothing to go back to.
    """

    def __init__(
        self,
        conversation: LiveConversation,
        program: Program,
        model: Callable[[], Model],
        names: dict[str, object],
        work: Callable[[NodeRunner], T],
        is_new: bool,
    ) -> None:
        self._conversation, self._program, self._model = conversation, program, model
        self._names, self._work, self._is_new = names, work, is_new
        self._interpreter: NodeRunner | None = None
        self._job: Job[Any] | None = None
        self._is_cancelled = False

    async def arun(self, emit: Emit[str] = discard) -> T:
        wait_for = functools.partial(self._wait_for, Loop.current())
        ended: Future[None] = Future()

        def run() -> list[T]:  # In a list, since `call_user` would await a value that can be awaited.
            if not ended.set_running_or_notify_cancel():
                return []
            try:
                return [self.run(wait_for, emit)]
            finally:
                ended.set_result(None)

        try:
            return (await call_user(run))[0]
        finally:
            if not ended.cancel() and not ended.done():
                self._cancel()
                with anyio.move_on_after(_UNWIND_SECONDS, shield=True):
                    await wait(ended)

    def _wait_for(self, loop: Loop, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        self._job = job = Job(loop, functools.partial(function, *args))
        if self._is_cancelled:
            job.cancel()
        return job.future.result()

    def _cancel(self) -> None:
        self._is_cancelled = True
        for running in (self._interpreter, self._job):
            if running is not None:
                running.cancel()

    def run(self, wait_for: Callable[..., Any] = callers.run, emit: Emit[str] = discard) -> T:
        conversation = self._conversation
        with conversation.locked(), trace_run("Autogram") as span:
            if conversation.state.program is not self._program:
                conversation.state = load(save(conversation.state), self._program)
            state = conversation.state
            before = None if self._is_new else StateBeforeTurn(state)
            environment = Environment(wait_for, self._model, conversation.kernel, emit)
            state.interpreter = self._interpreter = interpreter = NodeRunner(state, environment, self._names)
            try:
                if self._is_cancelled:
                    interpreter.cancel()
                outcome = self._work(interpreter)
                interpreter.check_not_halted()
            except BaseException as error:
                explained = interpreter.explain(error)
                if before is not None:
                    before.restore()
                raise explained from explained.__cause__
            finally:
                span.usage(interpreter.actions.usage.input_tokens, interpreter.actions.usage.output_tokens)
                state.interpreter = self._interpreter = None
                if state.status == "finished" or (self._is_new and state.status == "new"):
                    conversation.close()
            return outcome
