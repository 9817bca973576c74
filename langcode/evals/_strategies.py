"""The built-in strategies, and the `Task` that every strategy is given."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langcode._support.text import CODE_CHARS, OUTPUT_CHARS, clip, fence
from langcode.agent import Attempt, Brief, ChatReply, CodeAgent, Prompts, Run, Solution
from langcode.context import Docs
from langcode.models import Message, Model


@dataclass(frozen=True)
class Task:
    """A question as a strategy sees it, with a model and a kernel. It has no hidden tests or right answer.

    Attributes:
        question: The question's text.
        tests: Its public tests, if it has any.
        model: The evaluation's model. Calls made through it are counted.
        jupyter: A fresh kernel, whose methods are async if the strategy is an async function.
        docs: The evaluation's documentation, if it has any.
        max_attempts: The most model calls that the strategy should make.
        returns: The type to pass to the agent as `returns=`, or None if the question asks only for code.
    """

    question: str
    tests: str | None
    model: Model
    jupyter: Any
    docs: Docs | None
    max_attempts: int
    _options: dict[str, Any] = field(repr=False)
    returns: Any = None

    def agent(self, **options: Any) -> CodeAgent:
        """Return an agent on this task's model and kernel.

        Args:
            **options: Options of `CodeAgent`, which override the evaluation's.
        """
        settings = {"docs": self.docs, "max_attempts": self.max_attempts, **self._options, **options}
        return CodeAgent(self.model, self.jupyter, **settings)


Answer = Run | ChatReply | Solution | str | None
Strategy = Callable[[Task], Answer | Awaitable[Answer]]
"""A function, sync or async, that takes a `Task` and returns a `Run`, a `ChatReply`, a `Solution` or code."""


async def single(task: Task) -> Run:
    """Keep the first answer, whether or not it works."""
    return await _run(task, task.tests, max_attempts=1)


async def retry(task: Task) -> Run:
    """Ask again only after an error, and show the model the bare traceback."""
    return await _run(task, None, prompts=_TracebackPrompts(shown_tests=task.tests or ""))


async def feedback(task: Task) -> Run:
    """Ask again after an error or a failed test, and show the model its code and the failure, with no hints."""
    return await _run(task, task.tests, prompts=_TracebackPrompts(shown_tests=task.tests or ""))


async def full(task: Task) -> Run:
    """Use the agent with its defaults."""
    return await _run(task, task.tests)


async def resample(task: Task) -> Run:
    """Send the same request again until an answer passes the checks."""
    return await _run(task, task.tests, prompts=_SameRequestPrompts())


async def chat(task: Task) -> ChatReply:
    """Let the agent run as many cells as it needs, up to its `max_cells`."""
    options = {} if task.returns is None else {"returns": task.returns}
    return await task.agent().achat(task.question, **options)


async def _run(task: Task, tests: str | None, **agent_options: Any) -> Run:
    options = {} if task.returns is None else {"returns": task.returns}
    return await task.agent(**agent_options).arun(task.question, tests, **options)


BUILT_IN: dict[str, Strategy] = {
    each.__name__: each for each in (single, retry, full, resample, feedback, chat)
}


@dataclass(frozen=True)
class _TracebackPrompts(Prompts):
    """Prompts whose retry shows only the last attempt's code and its error, with none of the agent's hints."""

    shown_tests: str = ""
    """The tests to show the model even if they are not run, so that every strategy's first request is the same."""

    def opening(self, brief: Brief) -> list[Message]:
        return super().opening(replace(brief, tests=self.shown_tests))

    def retry(self, brief: Brief, attempts: Sequence[Attempt]) -> list[Message]:
        last = attempts[-1]
        said = fence(clip(last.solution.source, CODE_CHARS)) if last.solution else clip(last.reply, 1000)
        error = clip(last.failure.feedback if last.failure else "", OUTPUT_CHARS)
        return [
            {"role": "assistant", "content": said or "(nothing)"},
            {"role": "user", "content": f"That failed:\n{error}\n\nGive the whole program again, corrected."},
        ]


@dataclass(frozen=True)
class _SameRequestPrompts(Prompts):
    """Prompts that repeat the first request at every attempt, and tell the model nothing about failures."""

    first: list[Message] = field(default_factory=list)

    def opening(self, brief: Brief) -> list[Message]:
        # The first request is reused, because a later brief includes documentation that was chosen for the
        # last error. That would tell the model something about its failure.
        self.first[:] = self.first or super().opening(brief)
        return [message.copy() for message in self.first]

    def retry(self, brief: Brief, attempts: Sequence[Attempt]) -> list[Message]:
        return []
