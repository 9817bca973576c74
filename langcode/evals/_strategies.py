"""Ways to answer a question: what each is given, and the four that are built in."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langcode.agent import Attempt, Brief, CodeAgent, Prompts, Run, Solution
from langcode.agent._prompts import CODE_CHARS, OUTPUT_CHARS, clip, fence
from langcode.context import Docs
from langcode.models import Message, Model


@dataclass(frozen=True)
class Task:
    """All that a strategy is given. It holds neither the hidden tests nor the reference answer."""

    question: str
    tests: str | None
    model: Model
    jupyter: Any
    """A fresh kernel: a `Jupyter`, or an `AsyncJupyter` if the strategy is async."""
    docs: Docs | None
    max_attempts: int
    _options: dict[str, Any] = field(repr=False)

    def agent(self, **options: Any) -> CodeAgent:
        """An agent on this task's model and kernel, with the evaluation's settings unless overridden."""
        settings = {"docs": self.docs, "max_attempts": self.max_attempts, **self._options, **options}
        return CodeAgent(self.model, self.jupyter, **settings)


Answer = Run | Solution | str | None
Strategy = Callable[[Task], Answer | Awaitable[Answer]]


async def single(task: Task) -> Run:
    """One answer, whatever becomes of it."""
    return await task.agent(max_attempts=1).arun(task.question, task.tests)


async def retry(task: Task) -> Run:
    """Another answer only after an error, of which the model sees the bare traceback."""
    return await task.agent(prompts=_Traceback(shown_tests=task.tests or "")).arun(task.question)


async def full(task: Task) -> Run:
    """The agent as it comes."""
    return await task.agent().arun(task.question, task.tests)


async def resample(task: Task) -> Run:
    """The same request again until an answer passes the checks: the full flow, less its feedback."""
    return await task.agent(prompts=_SameRequest()).arun(task.question, task.tests)


BUILT_IN: dict[str, Strategy] = {each.__name__: each for each in (single, retry, full, resample)}


@dataclass(frozen=True)
class _Traceback(Prompts):
    shown_tests: str = ""
    """Shown but not run, so that every strategy starts from the same request."""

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
class _SameRequest(Prompts):
    first: list[Message] = field(default_factory=list)

    def opening(self, brief: Brief) -> list[Message]:
        # A later brief has the passages for the last error, which would be feedback.
        self.first[:] = self.first or super().opening(brief)
        return [message.copy() for message in self.first]

    def retry(self, brief: Brief, attempts: Sequence[Attempt]) -> list[Message]:
        return []
