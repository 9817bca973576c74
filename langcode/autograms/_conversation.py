"""A conversation's state and kernel, and the transaction that makes each turn all or nothing."""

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
from langcode._support.telemetry import trace_run
from langcode.autograms._memory.json_format import load, save
from langcode.autograms._memory.undo import StateBeforeTurn
from langcode.autograms._program.linking import Program
from langcode.autograms._runtime.actions import TurnServices
from langcode.autograms._runtime.conversation_state import ConversationState
from langcode.autograms._runtime.node_runner import NodeRunner
from langcode.errors import UsageError
from langcode.models import Model

if TYPE_CHECKING:
    from langcode.jupyter import Executor
    from langcode.jupyter._adapter import ExecutorAdapter

    Kernels = Executor | Callable[[], Executor | Awaitable[Executor]]

T = TypeVar("T")

_UNWIND_SECONDS = 5


class LiveConversation:
    """The private part of a `MemoryObject`: its state, its own kernel, and a lock against two turns at once."""

    def __init__(self, state: ConversationState) -> None:
        self.state = state
        self.kernels: Kernels | None = None
        """The `jupyter` argument of the autogram that is serving this conversation."""
        self._lock = threading.Lock()
        self._own_kernel: ExecutorAdapter | None = None
        self._close_kernel: Callable[[], object] | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        # Do not wait for the lock. The turn that holds it may need this thread's event loop, which would be a
        # deadlock.
        if not self._lock.acquire(blocking=False):
            raise UsageError("This conversation is in the middle of a turn. Wait for that turn to end.")
        try:
            yield
        finally:
            self._lock.release()

    async def kernel(self) -> ExecutorAdapter:
        """Return the kernel that all conversations share, or else this conversation's own, opened at first use."""
        from langcode.jupyter import Jupyter
        from langcode.jupyter._adapter import ExecutorAdapter

        source: Any = Jupyter.local if self.kernels is None else self.kernels
        if not callable(source) or (hasattr(source, "run_cell") and not isinstance(source, type)):
            return ExecutorAdapter(source)
        if self._own_kernel is None:
            # If this were cancelled, the kernel could still open and would never be closed.
            with anyio.CancelScope(shield=True):
                opened: Any = await call_user(source)
            self._own_kernel = ExecutorAdapter(opened)
            self._close_kernel = weakref.finalize(self, _close, opened, Loop.current())
        return self._own_kernel

    def close(self) -> None:
        close, self._close_kernel, self._own_kernel = self._close_kernel, None, None
        if close is not None:
            close()


def _close(executor: object, loop: Loop) -> None:
    """Close an executor. An async one is closed in the background, on the loop that opened it if possible."""
    from langcode.jupyter._adapter import release

    close = getattr(executor, "close", None)
    if close is not None and not is_async(close):
        close()
        return
    try:
        Job(loop, functools.partial(release, executor))
    except RuntimeError:  # That loop has ended.
        Job(callers, functools.partial(release, executor))


class Transaction(Generic[T]):
    """One turn, or one call of `apply_fn` or `simulate_user`. If it fails, the conversation is unchanged.

    An autogram's Python code blocks, so the work is blocking too. For an async caller, the work runs in a
    thread, and each call of a model or a kernel is sent back to the caller's event loop.

    Args:
        model: Returns the model. It is called only if a node needs the model.
        names: The values of `self` and `memory_object` in the program, if its settings allow those names.
        work: What to do, given the turn's `NodeRunner`.
        is_new: Whether the conversation starts with this turn, so that there is no earlier state to go back
            to.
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
        self._runner: NodeRunner | None = None
        self._job: Job[Any] | None = None
        self._is_cancelled = False

    async def arun(self, emit: Emit[str] = discard) -> T:
        """Do the work in a thread. If cancelled, stop the work, and wait a few seconds for it to be undone."""
        wait_for = functools.partial(self._wait_for, Loop.current())
        ended: Future[None] = Future()

        # The result is wrapped in a list, because `call_user` would await a result that is awaitable.
        def run() -> list[T]:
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
        """From the work's thread, run an async function on the caller's loop and wait for its result."""
        self._job = job = Job(loop, functools.partial(function, *args))
        if self._is_cancelled:
            job.cancel()
        return job.future.result()

    def _cancel(self) -> None:
        self._is_cancelled = True
        for running in (self._runner, self._job):
            if running is not None:
                running.cancel()

    def run(self, wait_for: Callable[..., Any] = callers.run, emit: Emit[str] = discard) -> T:
        """Do the work in this thread. `wait_for` runs an async function and returns its result."""
        conversation = self._conversation
        with conversation.locked(), trace_run("Autogram") as span:
            if conversation.state.program is not self._program:
                # Another `Autogram` object started this conversation. Loading checks that the programs match.
                conversation.state = load(save(conversation.state), self._program)
            state = conversation.state
            before = None if self._is_new else StateBeforeTurn(state)
            services = TurnServices(wait_for, self._model, conversation.kernel, emit)
            state.runner = self._runner = runner = NodeRunner(state, services, self._names)
            try:
                if self._is_cancelled:
                    runner.cancel()
                outcome = self._work(runner)
                runner.check_not_halted()
            except BaseException as error:
                explained = runner.explain(error)
                if before is not None:
                    before.restore()
                raise explained from explained.__cause__
            finally:
                span.usage(runner.actions.usage.input_tokens, runner.actions.usage.output_tokens)
                state.runner = self._runner = None
                if state.status == "finished" or (self._is_new and state.status == "new"):
                    conversation.close()
            return outcome
