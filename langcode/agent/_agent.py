"""The agent that users hold: its options, its kernel, and the sync and async ways in."""

from __future__ import annotations

import functools
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal, Self

import anyio

from langcode._concurrency import AsyncStream, Emit, Stream, call_user, callers, discard, wait
from langcode._durations import Duration
from langcode.agent._chatting import ChatFlow
from langcode.agent._checks import CheckLike, as_checks
from langcode.agent._events import AgentEvent, RunFinished
from langcode.agent._flow import Approve, Conversation, Flow
from langcode.agent._history import History
from langcode.agent._prompts import Prompts
from langcode.agent._records import ChatReply, Run
from langcode.agent._solving import RunFlow
from langcode.agent._suite import split_tests
from langcode.agent._trial import DEFAULT_TIMEOUT, cell_seconds, check_executor
from langcode.agent._turns import Turns, together
from langcode.errors import ModelError, SessionClosedError, UsageError, UsageTypeError
from langcode.jupyter import AsyncJupyter, Jupyter
from langcode.jupyter.client import as_async, check_usable
from langcode.models import Message, ModelLike, as_model
from langcode.tools import Tool, as_tool

if TYPE_CHECKING:
    from langcode.context import Docs

MAX_CANDIDATES = 32


class CodeAgent:
    """Has a model write code, checks it in a kernel, and feeds failures back until it works.

    One agent is one conversation: its runs queue, and each builds on the state that the last one left.
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        jupyter: Jupyter | AsyncJupyter | None = None,
        *,
        docs: str | Docs | None = None,
        max_attempts: int = 3,
        checks: Sequence[CheckLike] | None = None,
        approve: Approve | None = None,
        timeout: Duration | None = DEFAULT_TIMEOUT,
        reply_format: Literal["auto", "tool", "fenced"] = "auto",
        prompts: Prompts | None = None,
        tools: Iterable[Callable[..., Any] | Tool] = (),
        candidates: int = 1,
        write_tests: bool = False,
        token_budget: int | None = None,
        show_images: bool = False,
        max_cells: int = 8,
        history: Iterable[Message] | str | None = None,
    ) -> None:
        check_executor(jupyter)
        if reply_format not in ("auto", "tool", "fenced"):
            raise UsageError(f"reply_format must be 'auto', 'tool' or 'fenced', not {reply_format!r}.")
        for name, value, is_right, right in [
            ("docs", docs, isinstance(docs, str) or hasattr(docs, "acontext"), "text, or Docs.load(source)"),
            ("approve", approve, callable(approve), "a function of the solution"),
            ("prompts", prompts, isinstance(prompts, Prompts), "an instance of Prompts"),
            ("tools", tools, isinstance(tools, Iterable), "a list of functions"),
            ("history", history, isinstance(history, Iterable), "an agent's history, or its JSON"),
        ]:
            if value is not None and not is_right:
                raise UsageTypeError(f"{name} must be {right}, not {value!r}.")
        if _count("candidates", candidates) > MAX_CANDIDATES:
            raise UsageError(f"candidates may be at most {MAX_CANDIDATES}, not {candidates}.")
        model = as_model(model)
        wants_tool = (
            getattr(model, "prefers_tool", False) if reply_format == "auto" else reply_format == "tool"
        )
        self._conversation = Conversation(
            model=model,
            prompts=prompts or Prompts(),
            checks=as_checks(checks),
            docs=docs,
            tools=_distinct([as_tool(tool) for tool in tools or ()]),
            approve=approve,
            seconds=cell_seconds(timeout),
            max_attempts=_count("max_attempts", max_attempts),
            max_cells=_count("max_cells", max_cells),
            candidates=candidates,
            token_budget=None if token_budget is None else _count("token_budget", token_budget),
            write_tests=write_tests,
            show_images=show_images,
            reply_format="tool" if wants_tool else "fenced",
            history=History.from_json(history) if isinstance(history, str) else History(history or ()),
        )
        self._jupyter = jupyter
        self._owns_kernel = jupyter is None
        self._starting = threading.Lock()
        self._turns = Turns()
        self._closed = False

    @property
    def jupyter(self) -> Jupyter | AsyncJupyter:
        """The session that was given, or else the agent's own, which starts at first use."""
        with self._starting:
            self._refuse_closed()
            if self._jupyter is None:
                self._jupyter = Jupyter.local()
            return self._jupyter

    @property
    def history(self) -> History:
        return self._conversation.history

    def run(self, question: str, tests: str | None = None) -> Run:
        """Have the model write code that runs and, if `tests` are given, passes them."""
        return callers.run(self._run(question, tests), discard)

    async def arun(self, question: str, tests: str | None = None) -> Run:
        return await self._run(question, tests)(discard)

    def stream(self, question: str, tests: str | None = None) -> Stream[AgentEvent, Run]:
        """`run`, as events. The stream's `result` is the run."""
        return Stream(self._run(question, tests))

    def astream(self, question: str, tests: str | None = None) -> AsyncStream[AgentEvent, Run]:
        return AsyncStream(self._run(question, tests))

    def chat(self, message: str) -> ChatReply:
        """Have the model answer in prose, after running whichever cells it needs."""
        return callers.run(self._chat(message), discard)

    async def achat(self, message: str) -> ChatReply:
        return await self._chat(message)(discard)

    def stream_chat(self, message: str) -> Stream[AgentEvent, ChatReply]:
        """`chat`, as events. The stream's `result` is the reply."""
        return Stream(self._chat(message))

    def astream_chat(self, message: str) -> AsyncStream[AgentEvent, ChatReply]:
        return AsyncStream(self._chat(message))

    def stop(self) -> None:
        """End the run in progress, and any that wait behind it. Any thread may call this; it never blocks."""
        self._turns.stop()

    def reset(self) -> None:
        """Forget the conversation. The kernel keeps its state."""
        self._conversation.history = History()

    def close(self) -> None:
        """Stop, and close the kernel if the agent started it."""
        self._closed = True
        self.stop()
        with self._starting:
            if self._owns_kernel and isinstance(self._jupyter, Jupyter):
                self._jupyter.close()

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await call_user(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _run(self, question: str, tests: str | None) -> Callable[[Emit[AgentEvent]], Awaitable[Run]]:
        signal = self._accept("question", question)
        cases = [] if tests is None else split_tests(tests)

        async def work(emit: Emit[AgentEvent]) -> Run:
            flow = RunFlow(self._conversation, question, tests or "", cases, emit)
            await self._drive(flow, signal)
            run = Run(question, flow.reason, flow.best, flow.attempts, flow.usage, flow.earlier_code)
            await emit(
                RunFinished(
                    success=run.success, stop_reason=flow.reason, solution=run.solution, usage=run.usage
                )
            )
            return run

        return work

    def _chat(self, message: str) -> Callable[[Emit[AgentEvent]], Awaitable[ChatReply]]:
        signal = self._accept("message", message)

        async def work(emit: Emit[AgentEvent]) -> ChatReply:
            flow = ChatFlow(self._conversation, message, emit)
            await self._drive(flow, signal)
            reply = ChatReply(flow.answer, flow.reason, flow.attempts, flow.usage)
            await emit(
                RunFinished(
                    success=reply.success, stop_reason=flow.reason, answer=flow.answer, usage=flow.usage
                )
            )
            return reply

        return work

    def _accept(self, name: str, text: str) -> Future[None]:
        self._refuse_closed()
        if self._jupyter is not None:
            check_usable(self._jupyter)  # A tool that asks its own agent would wait for itself.
        if not isinstance(text, str):
            raise UsageTypeError(f"The {name} must be a string, not {type(text).__name__}.")
        if not text.strip():
            raise UsageError(f"The {name} is empty.")
        return self._turns.signal()

    async def _drive(self, flow: Flow, signal: Future[None]) -> None:
        async def in_turn() -> None:
            async with self._turns.take():
                try:
                    await flow.carry_out(await self._session())
                finally:
                    flow.conclude()

        try:
            await together([functools.partial(wait, signal), in_turn], until_first=True)
        except ModelError as error:
            error.attempts = flow.attempts
            raise
        except SessionClosedError:
            if not self._closed:
                raise

    async def _session(self) -> AsyncJupyter:
        jupyter = as_async(self._jupyter or await call_user(lambda: self.jupyter))
        # For each run, so that an async tool runs in this caller's loop, and no earlier code has replaced it.
        for tool in self._conversation.tools:
            await jupyter.expose(tool)
        return jupyter

    def _refuse_closed(self) -> None:
        if self._closed:
            raise SessionClosedError("This agent is closed. Make a new one; it can take this one's history.")


def _count(name: str, value: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise UsageTypeError(f"{name} must be a whole number, not {value!r}.")
    if value < 1:
        raise UsageError(f"{name} must be at least 1, not {value}.")
    return value


def _distinct(tools: list[Tool]) -> list[Tool]:
    names = [tool.name for tool in tools]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f'Two tools are named {twice!r}. Rename one with as_tool(function, name="...").')
    return tools
