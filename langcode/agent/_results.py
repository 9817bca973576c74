"""What `run` and `chat` return."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from langcode._support.text import paragraphs
from langcode.agent._display import headline, reply_display, reply_headline, run_display, show
from langcode.agent._export import Export
from langcode.agent._prompts.blocks import find_blocks
from langcode.agent._records import Attempt, Solution, StopReason
from langcode.errors import UsageError
from langcode.jupyter import ExecutionEvent, ExecutionResult, ImageString
from langcode.models import Usage


@dataclass
class Run:
    """What `CodeAgent.run` returns: the best program for a question, and the attempts that led to it.

    Attributes:
        question: What was asked.
        stop_reason: Why the run ended.
        best: The attempt that passed, or else the one that got furthest. None if the model never replied.
        attempts: All the attempts, in order.
        usage: The tokens of all the model's replies.
        value: The value that `returns=` asked for, as the code computed it. None if the run failed.
        warnings: A sentence for each reason to doubt the result, and for each thing that a rollback left behind.
    """

    question: str
    stop_reason: StopReason
    best: Attempt | None
    attempts: list[Attempt] = field(repr=False)
    usage: Usage
    _export: Export = field(default_factory=Export, repr=False, compare=False)
    value: Any = field(default=None, compare=False)
    warnings: list[str] = field(default_factory=list)

    @property
    def success(self) -> bool:
        """Whether the stop reason is "passed"."""
        return self.stop_reason == "passed"

    @property
    def solution(self) -> Solution | None:
        """The best attempt's program."""
        return self.best.solution if self.best else None

    @property
    def result(self) -> ExecutionResult | None:
        """The result of the best attempt's cell, or None if it did not run."""
        return self.best.result if self.best else None

    def to_script(self, path: str | os.PathLike[str]) -> Path:
        """Write a Python file that gives the same answer, and return its path.

        The solution follows every cell whose effects were in the kernel when it ran, whoever ran them. A comment
        at the top lists whatever the file cannot do again.

        Raises:
            UsageError: If the run has no solution.
        """
        return self._export.write_script(self._about(), path)

    def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write what `to_script` does as a notebook, with the solution's output, and return its path.

        Raises:
            UsageError: If the run has no solution.
        """
        return self._export.write_notebook(self._about(), path)

    def _about(self) -> str:
        """The description that heads a script or a notebook."""
        if self.solution is None:
            raise UsageError(f"There is nothing to export: the run ended ({self.stop_reason}) with no code.")
        failed = (
            "" if self.success else f"This code did not pass its checks (the run ended: {self.stop_reason})."
        )
        warnings = (f"Warning: {each}" for each in self.warnings)
        return paragraphs(self.question.strip(), failed, self.solution.prefix, *warnings)

    def to_display(self) -> tuple[dict[str, str], list[ExecutionEvent]]:
        """Return what a notebook shows: a summary as `text/html` and `text/plain`, and the output that follows it."""
        title = headline(self.stop_reason, len(self.attempts), self.usage)
        return run_display(title, self.attempts, self.best, self.warnings)

    def _ipython_display_(self) -> None:
        show(self.to_display())


@dataclass
class ChatReply:
    """What `CodeAgent.chat` returns: the answer to a message, and the cells that led to it.

    Attributes:
        answer: The model's prose. With `returns=`, the value as text.
        stop_reason: Why the model stopped running cells.
        attempts: The cells that the model ran, including those that failed.
        usage: The tokens of all the model's replies.
        value: The value that `returns=` asked for, as the code computed it. None if the agent failed.
        unsupported: The numbers in `answer`, as written, that are in no cell's output and in no question.
        warnings: A sentence for each other reason to doubt the answer, and for each thing that a rollback left
            behind.
    """

    answer: str
    stop_reason: StopReason
    attempts: list[Attempt] = field(repr=False)
    usage: Usage
    value: Any = field(default=None, compare=False)
    unsupported: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _question: str = field(default="", repr=False, compare=False)
    _export: Export = field(default_factory=Export, repr=False, compare=False)

    @property
    def success(self) -> bool:
        """Whether the stop reason is "passed"."""
        return self.stop_reason == "passed"

    @property
    def images(self) -> list[ImageString]:
        """The plots and other images from the cells that passed."""
        return [
            image for each in self.attempts if each.passed and each.result for image in each.result.images
        ]

    def to_script(self, path: str | os.PathLike[str]) -> Path:
        """Write a Python file that prints what the answer rests on, and return its path.

        It has every cell whose effects were in the kernel at the answer, whoever ran them. A comment at the top
        gives the message and the answer, and lists whatever the file cannot do again.

        Raises:
            UsageError: If no cell's effects were in the kernel.
        """
        return self._export.write_script(self._about(), path)

    def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write what `to_script` does as a notebook, with the output of this reply's cells, and return its path.

        Raises:
            UsageError: If no cell's effects were in the kernel.
        """
        return self._export.write_notebook(self._about(), path)

    def _about(self) -> str:
        """The description that heads a script or a notebook."""
        if not self._export.has_code:
            raise UsageError("There is nothing to export: no code led to this answer.")
        return paragraphs(
            self._question.strip(),
            "" if self.success else f"The agent did not succeed ({self.stop_reason}).",
            self.answer and f"Answer: {self.answer}",
            "" if self._export.results else "No code ran for this answer. These cells ran before it.",
            f"Nothing computed these numbers: {', '.join(self.unsupported)}." if self.unsupported else "",
            *(f"Warning: {each}" for each in self.warnings),
        )

    def to_display(self) -> tuple[dict[str, str], list[ExecutionEvent]]:
        """Return what a notebook shows: the answer as `text/html` and `text/plain`, and the cells' displays."""
        title = "" if self.success else reply_headline(self.stop_reason, self.attempts, self.usage)
        # A model that was told to run no more code may write some anyway, and that is no answer.
        is_code = not self.success and any(block.is_python for block in find_blocks(self.answer))
        answer = "" if is_code else self.answer
        warnings = list(self.warnings)
        if answer and self.unsupported:
            warnings.insert(0, f"Nothing computed these numbers: {', '.join(self.unsupported)}.")
        return reply_display(title, self.attempts, answer, warnings, is_markdown=self.value is None)

    def _ipython_display_(self) -> None:
        show(self.to_display())
