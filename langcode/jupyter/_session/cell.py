"""The life of one cell on one kernel: sent, begun, perhaps interrupted, and ended."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Literal, TypeVar

import anyio

from langcode._support.arguments import describe
from langcode._support.loops import core
from langcode.errors import UsageError, UsageTypeError
from langcode.jupyter._backends.interface import Kernel, Loss, Message
from langcode.jupyter._limits import Limits
from langcode.jupyter._output.buffer import EventBuffer
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult
from langcode.jupyter._output.fold import Fold

T = TypeVar("T")

GRACE_SECONDS = 2.0
"""How long a cell has to end after an interrupt. After that, it counts as stuck."""
_REPEAT_SECONDS = 0.5
"""How often an interrupt is sent again. The first may be lost, or may only stop a subprocess of the cell."""
_IDLE_SECONDS = 3.0
"""After the reply, this much time without a message means that the kernel has dropped the rest of the output."""
_END_OF_INPUT = "\x04"

Answerer = Callable[[str], Awaitable[str] | None]
"""Answers a cell's calls of exposed functions, which arrive as input requests. Returns None for any other prompt."""


class Cell:
    """One execute request, with its progress.

    A cell is created in the caller's thread. After that, only the core loop touches it, apart from its `mailbox`.

    Attributes:
        mailbox: Where the caller finds the events and the result.
        fold: Turns the kernel's messages into those events and that result.
        reply: The content of the kernel's `execute_reply`, once it has arrived.
        loss: Set if the kernel died or the connection broke before the cell ended.
        stopping: Why the cell is being interrupted, if it is.
        is_stuck: Whether the cell kept running after it was interrupted.
        was_heard: Whether the kernel sent any message about the cell.
        lost_its_kernel: Whether the session dropped its kernel because of this cell.
    """

    def __init__(
        self,
        code: str,
        limits: Limits,
        *,
        timeout: float | None,
        stdin: str | None = None,
        streamed: bool = False,
        expression: str | None = None,
    ) -> None:
        """With an `expression`, the cell is a query: it has no output, and the expression's value comes in `reply`."""
        _check_text("code", code, limits)
        if stdin is not None:
            _check_text("stdin", stdin, limits)
        self.id, self.code = uuid.uuid4().hex, code
        self.mailbox = Mailbox(limits.output_bytes if streamed else None)
        self.fold = Fold(self.id, limits, self.mailbox.put)
        self.reply: dict[str, Any] | None = None
        self.buffers: list[bytes] = []
        """Binary buffers to send with a query. They are replaced by any that the kernel sends back."""
        self.loss: Loss | None = None
        self.stopping: Literal["stopped", "timeout"] | None = None
        self.is_query = expression is not None
        self.is_stuck = self.was_heard = self.lost_its_kernel = False
        self._waiting: anyio.CancelScope | None = None
        self._timeout, self._stdin, self._expression = timeout, stdin, expression
        self._input_lines: deque[str] | None = None
        self._has_begun = self._is_idle = self._is_over = False
        self._seconds = self._last_heard = 0.0
        self._changed = asyncio.Event()
        self._answers: list[asyncio.Future[None]] = []

    @property
    def has_stdin(self) -> bool:
        return bool(self._stdin)

    @property
    def changed_nothing(self) -> bool:
        """Whether it is known that no code of the user's ran, as after a syntax error in langcode's own kernel."""
        return self.reply is not None and self.reply.get("ran_nothing") is True

    @property
    def _has_ended(self) -> bool:
        # The reply and the output come on different channels, and either may be first.
        return self.loss is not None or (self.reply is not None and self._is_idle)

    def stop(self, reason: Literal["stopped", "timeout"] = "stopped") -> None:
        if self.stopping is None and self.reply is None and not self._has_ended and not self._is_over:
            self.stopping, self.fold.interrupted = reason, True
            self._changed.set()
            if self._waiting is not None:
                self._waiting.cancel()

    def waiting(self) -> anyio.CancelScope:
        """Return a scope for waiting before the cell is sent, as for a lock. Stopping the cell cancels the wait."""
        self._waiting = anyio.CancelScope()
        if self.stopping:
            self._waiting.cancel()
        return self._waiting

    async def run(self, kernel: Kernel, answerer: Answerer | None = None) -> None:
        self._kernel, self._answerer = kernel, answerer
        if answerer is not None:
            await kernel.prepare_to_answer()
        self.loss, self._is_over = kernel.loss, False
        if self.stopping or self.loss:
            return
        request = self._request(kernel) | {"buffers": self.buffers}
        start = core.loop.time()
        timer = core.loop.call_later(self._timeout, self.stop, "timeout") if self._timeout else None
        kernel.watch(request, self)
        kernel.send("shell", request)
        try:
            await self._until(lambda: self._has_ended or self.reply is not None or self.stopping is not None)
            if self.stopping:
                await self._interrupt(kernel)
            if not self.is_stuck:
                await self._await_last_output()
        finally:
            kernel.unwatch()
            self._seconds, self._is_over = core.loop.time() - start, True
            for pending in (timer, *self._answers):
                if pending is not None:
                    pending.cancel()

    def _request(self, kernel: Kernel) -> Message:
        content = {
            "code": self.code,
            "silent": self.is_query,
            "store_history": not self.is_query,
            "user_expressions": {"result": self._expression} if self.is_query else {},
            "allow_stdin": self._answerer is not None or (self._stdin is not None and kernel.asks_for_stdin),
            "stop_on_error": False,  # Otherwise an error would cancel the next cell too.
        }
        return kernel.compose("execute_request", content, {"langcode": {"stdin": self._stdin}})

    async def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        if not condition():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not condition():
                        self._changed.clear()
                        await self._changed.wait()
        return condition()

    def _has_obeyed(self) -> bool:
        return self._has_ended or self.reply is not None

    async def _interrupt(self, kernel: Kernel) -> None:
        # Before the cell has begun, an interrupt would be lost, or would hit another client's cell.
        await self._until(lambda: self._has_begun or self._has_obeyed(), GRACE_SECONDS)
        deadline = core.loop.time() + GRACE_SECONDS
        while self._has_begun and not self._has_obeyed() and (left := deadline - core.loop.time()) > 0:
            await kernel.interrupt()
            await self._until(self._has_obeyed, min(left, _REPEAT_SECONDS))
        if not self._has_obeyed():
            self.loss = kernel.explain_silence()
        self.is_stuck = not self._has_obeyed()

    async def _await_last_output(self) -> None:
        while not await self._until(lambda: self._has_ended, _IDLE_SECONDS):
            if core.loop.time() - self._last_heard >= _IDLE_SECONDS:
                self.fold.feed("output_dropped", {"reason": "The end of the cell's output did not arrive."})
                return

    def on_message(self, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        self.was_heard, self._last_heard = True, core.loop.time()
        if kind == "status":
            self._is_idle = content["execution_state"] == "idle"
            self._has_begun |= self._expression is not None
        elif kind == "execute_input":
            self._has_begun = True
        elif kind == "input_request":
            self._answer(message)
        elif kind == "comm_msg" and self._expression is not None:
            self.buffers[:] = message.get("buffers", ())
        elif kind == "execute_reply":
            self.reply = content
        else:
            self.fold.feed(kind, content)
            return
        if self.stopping or self.reply is not None:
            self._changed.set()

    def on_loss(self, loss: Loss) -> None:
        if not self._has_ended:
            self.loss = loss
            self._changed.set()

    def _answer(self, request: Message) -> None:
        kernel = self._kernel

        def send(value: str) -> None:
            kernel.send("stdin", kernel.compose("input_reply", {"value": value}, parent=request))

        async def send_when_ready(answer: Awaitable[str]) -> None:
            send(await answer)

        prompt = request["content"].get("prompt", "")
        if self._answerer is not None and (answer := self._answerer(prompt)) is not None:
            self._answers = [core.spawn(send_when_ready(answer)), *(a for a in self._answers if not a.done())]
            return
        if self._input_lines is None:  # Our own kernels get all of `stdin` with the request, and never ask.
            self._input_lines = deque((self._stdin or "").splitlines())
        self.fold.feed("stream", {"name": "stdout", "text": prompt})
        send(self._input_lines.popleft() if self._input_lines else _END_OF_INPUT)

    @property
    def trouble(self) -> str | None:
        """Why the cell did not end by itself, as a sentence without its full stop."""
        if self.stopping is None:
            return self.loss.cause if self.loss else None
        what = "The cell was stopped"
        if self.stopping == "timeout":
            what = f"The cell timed out after {describe(self._timeout or 0)}"
        if self.is_stuck and not self._has_begun:
            return f"{what} before it began, as the kernel was busy with something else"
        if self.is_stuck:
            return f"{what}, and ignored the interrupt for {describe(GRACE_SECONDS)}"
        return f"{what}. {self.loss.cause}" if self.loss else what

    def conclude(self, notes: list[str], *, state_lost: bool) -> ExecutionResult:
        if self.reply is not None:
            self.fold.feed("execute_reply", self.reply)
        for note in notes:
            self.fold.note(note)
        self.fold.truncated |= self.mailbox.truncated
        return self.fold.result(
            self.stopping or (self.loss.status if self.loss else None),
            timedelta(seconds=self._seconds),
            state_lost=state_lost,
            exit_code=self.loss.exit_code if self.loss else None,
        )


async def run_to_end(cell: Cell, running: Awaitable[T]) -> T:
    """Await `running`, which runs `cell`. If the caller is cancelled, stop the cell and still wait for its end."""
    task = core.spawn(running)
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            cell.stop()
            with anyio.CancelScope(shield=True):
                await task


def _check_text(name: str, text: object, limits: Limits) -> None:
    if not isinstance(text, str):
        raise UsageTypeError(f"{name} must be a string, not {type(text).__name__}.")
    size = (
        len(text) if text.isascii() or len(text) > limits.code_bytes else len(text.encode(errors="replace"))
    )
    if size > limits.code_bytes:
        raise UsageError(
            f"The {name} has {size:,} bytes, over Limits.code_bytes ({limits.code_bytes:,}). "
            "Pass data in a file or with set()."
        )


Outcome = ExecutionResult | BaseException


class Mailbox:
    """Where the core loop leaves a cell's events and outcome, for a reader in any thread or event loop."""

    def __init__(self, budget: int | None) -> None:
        """`budget` is how many bytes of events may wait. With None, events are not kept, and only the outcome is."""
        self._lock = threading.Lock()
        self._events = None if budget is None else EventBuffer(budget)
        self._wakers: list[Callable[[], None]] = []
        self.outcome: Outcome | None = None

    @property
    def truncated(self) -> bool:
        return self._events is not None and self._events.truncated

    def put(self, event: ExecutionEvent, size: int) -> None:
        if (events := self._events) is not None:
            with self._lock:
                events.append(event, size)
            self._wake()

    def finish(self, outcome: Outcome) -> None:
        with self._lock:
            self.outcome = self.outcome or outcome
        self._wake()

    def discard_events(self) -> None:
        self._events = None

    def _wake(self) -> None:
        with self._lock:
            wakers, self._wakers = self._wakers, []
        for wake in wakers:
            wake()

    def take(self, wake: Callable[[], None]) -> ExecutionEvent | Outcome | None:
        """Return the next event, or the outcome after the last. If there is nothing yet, call `wake` when there is."""
        with self._lock:
            events = self._events
            item = (events.pop() if events is not None else None) or self.outcome
            if item is None:
                self._wakers.append(wake)
            return item
