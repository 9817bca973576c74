"""`CodeAgent`: it validates the options, owns or borrows a kernel, and runs each question in a loop of attempts."""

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
from langcode._support.telemetry import trace_run
from langcode.agent._attempt import AttemptLoop
from langcode.agent._chat import ChatLoop
from langcode.agent._checks.checklist import DEFAULT_CHECKS, Check, CheckLike, as_checks, suite_check
from langcode.agent._checks.grading import DEFAULT_TIMEOUT
from langcode.agent._checks.returns import Returns
from langcode.agent._conversation import Approve, Conversation, History, Review
from langcode.agent._events import AgentEvent, RunFinished
from langcode.agent._prompts.prompts import Prompts
from langcode.agent._results import ChatReply, Run
from langcode.agent._run import RunLoop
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
    """Has a model write code, checks the code in a kernel, and feeds failures back until it works.

    One agent is one conversation. Its questions are answered one at a time, and each sees the variables that the
    earlier ones left.

    Args:
        model: A model, its name, or a function of the messages. Default: the one that the environment names.
        jupyter: A session, or any other object with `run_cell`. Default: a local kernel of the agent's own.
        docs: Documentation for the model. A large `Docs` is searched for the question and the last error.
        max_attempts: How many attempts a question gets. In a chat, how many cells may fail in a row.
        checks: Everything that the agent checks, apart from `tests=` and `returns=`: names from `DEFAULT_CHECKS`,
            and your own functions of the solution and the kernel. Default: all of `DEFAULT_CHECKS`.
        approve: Called with each solution before it runs. If it returns False, the run ends as "rejected".
        review: Called with each attempt that has passed, whose `changes` say what it did. If it returns False,
            the attempt is undone, files included, and the run ends as "rejected".
        timeout: The limit for each cell and each test, in milliseconds or as a timedelta.
        reply_format: Whether `run` asks for the program in a tool call or in a fenced block. "auto" asks for a
            tool call if the model's `prefers_tool` is true.
        prompts: What the model is told, if not the default `Prompts()`.
        tools: Functions on the host that the code can call. The executor must have `expose`.
        candidates: How many replies to ask for at each attempt, up to 32. With `returns=`, they vote on the value.
            A chat without `returns=` always asks for one.
        write_tests: Have the model write tests too. Failing them costs an attempt, but never fails a run.
        token_budget: No attempt starts once a question has used this many tokens.
        show_images: Send the model the plots that its code made.
        max_cells: How many cells the model may run for one chat message.
        history: An earlier agent's `history`, or its JSON, to continue that conversation.

    Raises:
        UsageError: If an argument is invalid.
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
        for name, value, is_valid, expected in [
            ("docs", docs, isinstance(docs, str) or hasattr(docs, "acontext"), "text, or Docs.load(source)"),
            ("approve", approve, callable(approve), "a function of the solution"),
            ("review", review, callable(review), "a function of the attempt"),
            ("prompts", prompts, isinstance(prompts, Prompts), "an instance of Prompts"),
            ("tools", tools, isinstance(tools, Iterable), "a list of functions"),
            ("history", history, isinstance(history, Iterable), "an agent's history, or its JSON"),
        ]:
            if value is not None and not is_valid:
                raise UsageTypeError(f"{name} must be {expected}, not {value!r}.")
        model = as_model(model)
        wants_tool = (
            getattr(model, "prefers_tool", False) if reply_format == "auto" else reply_format == "tool"
        )
        self._conversation = Conversation(
            model=model,
            prompts=prompts or Prompts(),
            checks=as_checks(DEFAULT_CHECKS if checks is None else checks),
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
        return cast(ExecutorT, self._get_or_start_executor().executor)

    @property
    def history(self) -> History:
        """The messages of the conversation so far. The kernel's variables are not part of it."""
        return self._conversation.history

    @property
    def review(self) -> Review | None:
        """The `review` function. You can replace it between questions."""
        return self._conversation.review

    @review.setter
    def review(self, review: Review | None) -> None:
        self._conversation.review = review

    def run(self, question: str, tests: str | None = None, *, returns: Any = None) -> Run:
        """Have the model write a program that runs and passes its checks.

        Args:
            question: What the program is to do.
            tests: Python source with tests that the program must pass.
            returns: A type that pydantic validates, a DataFrame, or a JSON Schema as a dict. The program must
                compute a value of this type, which becomes the run's `value`.

        Returns:
            The run. If no program passed, its `success` is false, and nothing is raised.

        Raises:
            ModelError: If the model gave no reply. The error's `attempts` has the attempts made until then.
            UsageError: If an argument is invalid.
            SessionClosedError: If the agent or its session is closed.
        """
        return callers.run(self._prepare_run(question, tests, returns), discard)

    async def arun(self, question: str, tests: str | None = None, *, returns: Any = None) -> Run:
        """Like `run`, for asyncio and trio. Cancelling it rolls the current attempt back."""
        return await self._prepare_run(question, tests, returns)(discard)

    def stream(
        self, question: str, tests: str | None = None, *, returns: Any = None
    ) -> Stream[AgentEvent, Run]:
        """Like `run`, but yield events as they happen. Afterwards the stream's `result` is the run."""
        return Stream(self._prepare_run(question, tests, returns))

    def astream(
        self, question: str, tests: str | None = None, *, returns: Any = None
    ) -> AsyncStream[AgentEvent, Run]:
        """Like `stream`, for `async with` and `async for`."""
        return AsyncStream(self._prepare_run(question, tests, returns))

    def chat(self, message: str, *, returns: Any = None) -> ChatReply:
        """Have the model answer a message, after running whichever cells it needs.

        Args:
            message: What to ask.
            returns: A type that pydantic validates, a DataFrame, or a JSON Schema as a dict. A cell must compute
                a value of this type, which becomes the reply's `value`.

        Returns:
            The answer, with the cells that led to it.

        Raises:
            ModelError: If the model gave no reply. The error's `attempts` has the attempts made until then.
            UsageError: If an argument is invalid.
            SessionClosedError: If the agent or its session is closed.
        """
        return callers.run(self._prepare_chat(message, returns), discard)

    async def achat(self, message: str, *, returns: Any = None) -> ChatReply:
        """Like `chat`, for asyncio and trio. Cancelling it rolls the running cell back."""
        return await self._prepare_chat(message, returns)(discard)

    def stream_chat(self, message: str, *, returns: Any = None) -> Stream[AgentEvent, ChatReply]:
        """Like `chat`, but yield events as they happen. Afterwards the stream's `result` is the reply."""
        return Stream(self._prepare_chat(message, returns))

    def astream_chat(self, message: str, *, returns: Any = None) -> AsyncStream[AgentEvent, ChatReply]:
        """Like `stream_chat`, for `async with` and `async for`."""
        return AsyncStream(self._prepare_chat(message, returns))

    def stop(self) -> None:
        """End the run in progress, and any that wait behind it. Any thread may call this; it never blocks."""
        self._turns.stop()

    def reset(self) -> None:
        """Forget the conversation. The kernel keeps its variables."""
        self._conversation.history = History()

    def close(self) -> None:
        """Stop any run, and close the kernel if the agent started it."""
        self._closed = True
        self.stop()
        with self._starting:
            if self._own_kernel is not None:
                self._own_kernel.close()

    async def aclose(self) -> None:
        """Like `close`, for asyncio and trio."""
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

    def _prepare_run(
        self, question: str, tests: str | None, returns: Any
    ) -> Callable[[Emit[AgentEvent]], Awaitable[Run]]:
        """Validate the arguments now, so that `stream` raises at the call, and return the work to be done."""
        stop_signal = self._accept("question", question)
        checks: list[Check] = [] if tests is None else [suite_check("tests", tests)]
        wanted = None if returns is None else Returns(returns)

        async def work(emit: Emit[AgentEvent]) -> Run:
            loop = RunLoop(self._conversation, question, wanted, emit, tests or "", checks)
            await self._work_on(loop, stop_signal)
            run = loop.run()
            await emit(_run_finished(run, wanted, solution=run.solution, brought_back=loop.brought_back))
            return run

        return work

    def _prepare_chat(self, message: str, returns: Any) -> Callable[[Emit[AgentEvent]], Awaitable[ChatReply]]:
        stop_signal = self._accept("message", message)
        wanted = None if returns is None else Returns(returns)

        async def work(emit: Emit[AgentEvent]) -> ChatReply:
            loop = ChatLoop(self._conversation, message, wanted, emit)
            await self._work_on(loop, stop_signal)
            reply = loop.reply()
            await emit(
                _run_finished(reply, wanted, answer=reply.answer, unsupported=tuple(reply.unsupported))
            )
            return reply

        return work

    def _accept(self, name: str, text: str) -> Future[None]:
        """Validate a question or a message, and return the future that `stop` will complete."""
        self._raise_if_closed()
        if self._executor is not None:
            self._executor.check_usable()  # Raises if a tool calls its own agent, which would be a deadlock.
        if not isinstance(text, str):
            raise UsageTypeError(f"The {name} must be a string, not {type(text).__name__}.")
        if not text.strip():
            raise UsageError(f"The {name} is empty.")
        return self._turns.stop_signal()

    async def _work_on(self, loop: AttemptLoop, stop_signal: Future[None]) -> None:
        """Wait for the earlier questions, and then run the loop until it ends or `stop` is called."""

        async def in_turn() -> None:
            async with self._turns.take():
                try:
                    await loop.execute(self._executor or await call_user(self._get_or_start_executor))
                finally:
                    loop.conclude()

        with trace_run("CodeAgent") as span:
            try:
                await together([functools.partial(wait, stop_signal), in_turn], until_first=True)
            except Exception as error:
                if isinstance(error, ModelError):
                    error.attempts, error.usage = loop.attempts, loop.usage
                if not (isinstance(error, SessionClosedError) and self._closed):
                    await loop.announce_end()
                    raise
            await loop.announce_end()
            span.usage(loop.usage.input_tokens, loop.usage.output_tokens)
            span.set({"langcode.stop_reason": loop.reason})
            if loop.reason != "passed":
                span.fail(loop.reason)

    def _get_or_start_executor(self) -> ExecutorAdapter:
        with self._starting:
            self._raise_if_closed()
            if self._executor is None:
                self._own_kernel = Jupyter.local()
                self._executor = ExecutorAdapter(self._own_kernel)
            return self._executor

    def _raise_if_closed(self) -> None:
        if self._closed:
            raise SessionClosedError("This agent is closed. Make a new one; it can take this one's history.")


def _run_finished(result: Run | ChatReply, returns: Returns | None, **fields: Any) -> RunFinished:
    return RunFinished(
        success=result.success,
        stop_reason=result.stop_reason,
        usage=result.usage,
        warnings=tuple(result.warnings),
        value=result.value if returns and returns.json_schema else None,
        **fields,
    )
