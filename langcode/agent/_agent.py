"""The agent that users hold: its options, its kernel, and the sync and async ways in."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, cast

import anyio
from typing_extensions import TypeVar

from langcode._support.arguments import Duration, check_count, to_seconds
from langcode._support.loops import call_user, callers, wait
from langcode._support.streams import AsyncStream, Emit, Stream, discard
from langcode._support.tracing import trace_run
from langcode.agent._chat import ChatFlow
from langcode.agent._checks.grading import DEFAULT_TIMEOUT
from langcode.agent._checks.kinds import CheckLike, as_checks, suite_check
from langcode.agent._checks.value import Returns
from langcode.agent._conversation import Approve, Conversation, Review
from langcode.agent._events import AgentEvent, RunFinished
from langcode.agent._flow import Flow
from langcode.agent._history import History
from langcode.agent._prompts.prompts import Prompts
from langcode.agent._records import ChatReply, Run
from langcode.agent._run import RunFlow
from langcode.agent._tools import AgentTools
from langcode.agent._turns import Turns, together
from langcode.errors import ModelError, SessionClosedError, UsageError, UsageTypeError
from langcode.jupyter import Executor, Jupyter
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.models import Message, ModelLike, as_model
from langcode.tools import Tool

if TYPE_CHECKING:
    from langcode.context import Docs

MAX_CANDIDATES = 32


ExecutorT = TypeVar("ExecutorT", bound=Executor, default=Jupyter, covariant=True)


class CodeAgent(Generic[ExecutorT]):
    """Has a model write code, checks it in a kernel, and feeds failures back until it works.

    One agent is one conversation: its runs queue, and each builds on the state that the last one left.

    Args:
        model: A model, its name, or a function of the messages. Default: from the environment.
        jupyter: A session, or any other object with `run_cell`. Default: a local kernel of the agent's own.
        docs: Documentation for the model. A large `Docs` is searched for the question and the last error.
        max_attempts: How many attempts a question gets. In a chat, how many cells may fail in a row.
        checks: What a solution must pass before its tests. Default: "imports" and "execution".
        approve: Sees each solution before it runs. A false answer ends the run as "rejected".
        review: Sees each attempt that has passed, with its `changes`. A false answer undoes it, files included,
            and ends the run as "rejected".
        timeout: For each cell and each test, in milliseconds or as a timedelta.
        reply_format: Whether `run` asks for a tool call or a fenced block. "auto" leaves it to the model.
        prompts: Other words for the model.
        tools: Functions on the host that the code can call. The executor must have `expose`.
        candidates: How many replies `run` asks for at each attempt, up to 32.
        write_tests: Have the model write tests too. Failing them costs an attempt, but never fails a run.
        token_budget: No attempt starts once a question has used this many tokens.
        show_images: Send the model the plots that it made.
        max_cells: How many cells the model may run for one chat message.
        history: An earlier agent's `history`, or its JSON.

    Raises:
        UsageError: If an argument cannot be right.
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        jupyter: ExecutorT | None = None,
        *,
        docs: str | Docs | None = None,
        max_attempts: int = 3,
        checks: Sequence[CheckLike] | None = None,
        approve: Approve | None = None,
        review: Review | None = None,
        timeout: Duration | None = DEFAULT_TIMEOUT,
        reply_format: Literal["auto", "tool", "fenced"] = "auto",
        prompts: Prompts | None = None,
        tools: Iterable[Callable[..., Any] | Tool | Any] = (),
        candidates: int = 1,
        write_tests: bool = False,
        token_budget: int | None = None,
        show_images: bool = False,
        max_cells: int = 8,
        history: Iterable[Message] | str | None = None,
    ) -> None:
        self._executor = None if jupyter is None else ExecutorAdapter(jupyter)
        if reply_format not in ("auto", "tool", "fenced"):
            raise UsageError(f"reply_format must be 'auto', 'tool' or 'fenced', not {reply_format!r}.")
        for name, value, is_right, right in [
            ("docs", docs, isinstance(docs, str) or hasattr(docs, "acontext"), "text, or Docs.load(source)"),
            ("approve", approve, callable(approve), "a function of the solution"),
            ("review", review, callable(review), "a function of the attempt"),
            ("prompts", prompts, isinstance(prompts, Prompts), "an instance of Prompts"),
            ("tools", tools, isinstance(tools, Iterable), "a list of functions"),
            ("history", history, isinstance(history, Iterable), "an agent's history, or its JSON"),
        ]:
            if value is not None and not is_right:
                raise UsageTypeError(f"{name} must be {right}, not {value!r}.")
        model = as_model(model)
        wants_tool = (
            getattr(model, "prefers_tool", False) if reply_format == "auto" else reply_format == "tool"
        )
        self._conversation = Conversation(
            model=model,
            prompts=prompts or Prompts(),
            checks=as_checks(checks),
            docs=docs,
            tools=AgentTools(tools or ()),
            approve=approve,
            review=review,
            seconds=to_seconds(timeout) or math.inf,
            max_attempts=check_count("max_attempts", max_attempts),
            max_cells=check_count("max_cells", max_cells),
            candidates=check_count("candidates", candidates, most=MAX_CANDIDATES),
            token_budget=None if token_budget is None else check_count("token_budget", token_budget),
            write_tests=write_tests,
            show_images=show_images,
            reply_format="tool" if wants_tool else "fenced",
            history=History.from_json(history) if isinstance(history, str) else History(history or ()),
        )
        if self._conversation.tools and self._executor and not self._executor.has("expose"):
            raise UsageError(f"tools need an executor with expose(), and {type(jupyter).__name__} has none.")
        self._own_kernel: Jupyter | None = None
        self._starting = threading.Lock()
        self._turns = Turns()
        self._closed = False

    @property
    def jupyter(self) -> ExecutorT:
        """The executor that was given, or else the agent's own session, which starts at first use."""
        return cast(ExecutorT, self._started().executor)

    @property
    def history(self) -> History:
        """The conversation so far. It holds none of the kernel's variables."""
        return self._conversation.history

    def run(self, question: str, tests: str | None = None, *, returns: Any = None) -> Run:
        """Have the model write a program that runs and passes its checks.

        Args:
            question: What the program is to do.
            tests: Python source with tests that it must pass.
            returns: A type that pydantic validates, or a DataFrame. The code must compute a value of it,
                which becomes the result's `value`.

        Returns:
            The run. Code that never passed is a run whose `success` is false, and no error.

        Raises:
            ModelError: If the model gave no reply. Its `attempts` has what was done until then.
            UsageError: If an argument cannot be right.
            SessionClosedError: If the agent or its session is closed.
        """
        return callers.run(self._run(question, tests, returns), discard)

    async def arun(self, question: str, tests: str | None = None, *, returns: Any = None) -> Run:
        """`run`, for asyncio and trio. Cancelling it rolls the attempt back."""
        return await self._run(question, tests, returns)(discard)

    def stream(
        self, question: str, tests: str | None = None, *, returns: Any = None
    ) -> Stream[AgentEvent, Run]:
        """`run`, as events. The stream's `result` is the run."""
        return Stream(self._run(question, tests, returns))

    def astream(
        self, question: str, tests: str | None = None, *, returns: Any = None
    ) -> AsyncStream[AgentEvent, Run]:
        """`stream`, for `async with` and `async for`."""
        return AsyncStream(self._run(question, tests, returns))

    def chat(self, message: str, *, returns: Any = None) -> ChatReply:
        """Have the model answer a message, after running whichever cells it needs.

        Args:
            message: What to ask.
            returns: A type that pydantic validates, or a DataFrame. The code must compute a value of it,
                which becomes the result's `value`.

        Returns:
            The answer, with the cells that led to it.

        Raises:
            ModelError: If the model gave no reply. Its `attempts` has what was done until then.
            UsageError: If an argument cannot be right.
            SessionClosedError: If the agent or its session is closed.
        """
        return callers.run(self._chat(message, returns), discard)

    async def achat(self, message: str, *, returns: Any = None) -> ChatReply:
        """`chat`, for asyncio and trio. Cancelling it rolls the running cell back."""
        return await self._chat(message, returns)(discard)

    def stream_chat(self, message: str, *, returns: Any = None) -> Stream[AgentEvent, ChatReply]:
        """`chat`, as events. The stream's `result` is the reply."""
        return Stream(self._chat(message, returns))

    def astream_chat(self, message: str, *, returns: Any = None) -> AsyncStream[AgentEvent, ChatReply]:
        """`stream_chat`, for `async with` and `async for`."""
        return AsyncStream(self._chat(message, returns))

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
            if self._own_kernel is not None:
                self._own_kernel.close()

    async def aclose(self) -> None:
        """`close`, for asyncio and trio."""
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

    def _run(
        self, question: str, tests: str | None, returns: Any
    ) -> Callable[[Emit[AgentEvent]], Awaitable[Run]]:
        signal = self._accept("question", question)
        checks = [] if tests is None else [suite_check("tests", tests)]
        wanted = None if returns is None else Returns(returns)

        async def work(emit: Emit[AgentEvent]) -> Run:
            flow = RunFlow(self._conversation, question, wanted, emit, tests or "", checks)
            await self._drive(flow, signal)
            run = flow.run()
            await emit(_run_finished(run, solution=run.solution))
            return run

        return work

    def _chat(self, message: str, returns: Any) -> Callable[[Emit[AgentEvent]], Awaitable[ChatReply]]:
        signal = self._accept("message", message)
        wanted = None if returns is None else Returns(returns)

        async def work(emit: Emit[AgentEvent]) -> ChatReply:
            flow = ChatFlow(self._conversation, message, wanted, emit)
            await self._drive(flow, signal)
            reply = flow.reply()
            await emit(_run_finished(reply, answer=reply.answer, unsupported=tuple(reply.unsupported)))
            return reply

        return work

    def _accept(self, name: str, text: str) -> Future[None]:
        self._refuse_closed()
        if self._executor is not None:
            self._executor.check_usable()  # A tool that asks its own agent would wait for itself.
        if not isinstance(text, str):
            raise UsageTypeError(f"The {name} must be a string, not {type(text).__name__}.")
        if not text.strip():
            raise UsageError(f"The {name} is empty.")
        return self._turns.signal()

    async def _drive(self, flow: Flow, signal: Future[None]) -> None:
        async def in_turn() -> None:
            async with self._turns.take():
                try:
                    await flow.execute(self._executor or await call_user(self._started))
                finally:
                    flow.conclude()

        with trace_run("CodeAgent") as span:
            try:
                await together([functools.partial(wait, signal), in_turn], until_first=True)
            except ModelError as error:
                error.attempts = flow.attempts
                raise
            except SessionClosedError:
                if not self._closed:
                    raise
            span.usage(flow.usage.input_tokens, flow.usage.output_tokens)
            span.set({"langcode.stop_reason": flow.reason})
            if flow.reason != "passed":
                span.fail(flow.reason)

    def _started(self) -> ExecutorAdapter:
        with self._starting:
            self._refuse_closed()
            if self._executor is None:
                self._own_kernel = Jupyter.local()
                self._executor = ExecutorAdapter(self._own_kernel)
            return self._executor

    def _refuse_closed(self) -> None:
        if self._closed:
            raise SessionClosedError("This agent is closed. Make a new one; it can take this one's history.")


def _run_finished(result: Run | ChatReply, **fields: Any) -> RunFinished:
    return RunFinished(
        success=result.success,
        stop_reason=result.stop_reason,
        usage=result.usage,
        warnings=tuple(result.warnings),
        **fields,
    )
