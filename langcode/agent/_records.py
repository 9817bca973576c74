"""What an agent's work leaves behind: solutions, verdicts, attempts and runs."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from langcode.agent._source import split_imports
from langcode.agent.rendering._export import write_notebook, write_script
from langcode.errors import UsageError
from langcode.jupyter import ExecutionResult, ImageString
from langcode.models import Usage

StopReason = Literal["passed", "max_attempts", "repeated", "rejected", "budget", "stopped"]

MODEL_TESTS = "model_tests"
"""The one check whose failure is only advice."""


class Solution(BaseModel):
    """A Python program that answers the question."""

    model_config = ConfigDict(frozen=True)

    prefix: str = Field("", description="The approach, in a sentence or two.")
    imports: str = Field("", description="The import statements, one a line.")
    code: str = Field(description="The rest of the program, as plain source.")

    @property
    def source(self) -> str:
        """The whole program, as it is run."""
        return "\n\n".join(part for part in (self.imports, self.code) if part)

    @classmethod
    def from_source(cls, source: str, prefix: str = "") -> Self:
        imports, code = split_imports(source.replace("\r\n", "\n"))
        return cls(prefix=prefix, imports=imports, code=code)


@dataclass(frozen=True)
class TestResult:
    """How one test went. `actual` and `expected` are reprs, set when a comparison failed."""

    __test__ = False  # Not for pytest to collect.

    name: str
    status: Literal["passed", "failed", "error", "timeout", "skipped"]
    message: str = ""
    actual: str | None = None
    expected: str | None = None
    ran: bool = True

    @property
    def passed(self) -> bool:
        return self.status == "passed"


@dataclass(frozen=True)
class Verdict:
    """A check's judgement. `feedback` says what went wrong, and `hints` what the kernel knows about it."""

    passed: bool
    feedback: str = ""
    hints: str = ""
    check: str = ""
    tests: tuple[TestResult, ...] = ()


@dataclass
class Attempt:
    """One reply of the model, and what became of it."""

    number: int = 1
    candidate: int = 1
    reply: str = field(default="", repr=False)
    solution: Solution | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    result: ExecutionResult | None = field(default=None, repr=False)
    usage: Usage = field(default_factory=Usage, repr=False)
    rolled_back: bool = False
    rollback_error: str | None = None
    """Why the kernel still has what this attempt did to it, if it should not."""
    state_lost: bool = False
    repeated: bool = False
    """The same code had failed earlier in the run."""

    @property
    def passed(self) -> bool:
        return all(verdict.passed or verdict.check == MODEL_TESTS for verdict in self.verdicts)

    @property
    def failure(self) -> Verdict | None:
        return next((verdict for verdict in self.verdicts if not verdict.passed), None)

    @property
    def tests(self) -> tuple[TestResult, ...]:
        """The results of the caller's tests."""
        return next((verdict.tests for verdict in self.verdicts if verdict.check == "tests"), ())


def progress(attempt: Attempt) -> tuple[bool, bool, int, int]:
    """Orders attempts by how far they got."""
    return (
        attempt.passed,
        attempt.solution is not None,
        sum(verdict.passed for verdict in attempt.verdicts),
        sum(test.passed for verdict in attempt.verdicts for test in verdict.tests),
    )


@dataclass
class Run:
    """The outcome of a question. `best` is the attempt that passed, or else the one that got furthest."""

    question: str
    stop_reason: StopReason
    best: Attempt | None
    attempts: list[Attempt] = field(repr=False)
    usage: Usage
    _earlier: tuple[str, ...] = field(default=(), repr=False)
    """The cells that the conversation had kept before, on which the solution may build."""

    @property
    def success(self) -> bool:
        return self.stop_reason == "passed"

    @property
    def solution(self) -> Solution | None:
        return self.best.solution if self.best else None

    @property
    def result(self) -> ExecutionResult | None:
        return self.best.result if self.best else None

    def to_script(self, path: str | os.PathLike[str]) -> Path:
        """Write the solution as a Python file, after the conversation's earlier code, and return the path.

        Raises:
            UsageError: If the run has no solution.
        """
        return write_script(*self._exported(), Path(path))

    def to_notebook(self, path: str | os.PathLike[str]) -> Path:
        """Write the question, the solution and its output as a notebook, and return the path.

        Raises:
            UsageError: If the run has no solution.
        """
        return write_notebook(*self._exported(), self.result.events if self.result else (), Path(path))

    def _exported(self) -> tuple[str, list[str]]:
        """The words and the cells of a script or a notebook."""
        if self.solution is None:
            raise UsageError(f"There is nothing to export: the run ended ({self.stop_reason}) with no code.")
        failed = f"This code did not pass its checks (the run ended: {self.stop_reason})."
        about = [self.question.strip(), "" if self.success else failed, self.solution.prefix]
        return "\n\n".join(filter(None, about)), [*self._earlier, self.solution.source]

    def _ipython_display_(self) -> None:
        from langcode.agent.rendering._display import show_run

        show_run(self)


@dataclass
class ChatReply:
    """An answer in prose. `attempts` are the cells that the model ran to reach it."""

    answer: str
    stop_reason: StopReason
    attempts: list[Attempt] = field(repr=False)
    usage: Usage

    @property
    def success(self) -> bool:
        return self.stop_reason == "passed"

    @property
    def images(self) -> list[ImageString]:
        """The plots of the cells that worked."""
        return [
            image for each in self.attempts if each.passed and each.result for image in each.result.images
        ]

    def _ipython_display_(self) -> None:
        from langcode.agent.rendering._display import show_reply

        show_reply(self)
