"""What an agent's work leaves behind: solutions, verdicts, attempts and runs."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from langcode.agent._rendering.export import write_notebook, write_script
from langcode.agent._source import split_imports
from langcode.errors import UsageError
from langcode.jupyter import Changes, ExecutionResult, ImageString, RestoreReport
from langcode.models import Usage

StopReason = Literal["passed", "max_attempts", "repeated", "rejected", "budget", "stopped", "not_undone"]

MODEL_TESTS = "model_tests"
DOUBTS = "doubts"
ADVICE = (MODEL_TESTS, DOUBTS)
"""The checks whose failure asks the model for a second opinion, and never fails a run."""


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
        """Return a program as a solution, with the imports that open it set apart."""
        imports, code = split_imports(source.replace("\r\n", "\n"))
        return cls(prefix=prefix, imports=imports, code=code)


@dataclass(frozen=True)
class TestResult:
    """How one test went.

    Attributes:
        name: The test's name, or the source of a bare assert.
        status: How it ended.
        message: What went wrong.
        actual: The repr of the value that the code gave, when a comparison failed.
        expected: The repr of the value that the test wanted.
        ran: False for a test that was never started. One that its author marked to be skipped still has the
            status "passed", unless no test ran at all.
    """

    __test__ = False  # Not for pytest to collect.

    name: str
    status: Literal["passed", "failed", "error", "timeout", "skipped"]
    message: str = ""
    actual: str | None = None
    expected: str | None = None
    ran: bool = True

    @property
    def passed(self) -> bool:
        """Whether the status is "passed"."""
        return self.status == "passed"


@dataclass(frozen=True)
class Verdict:
    """A check's judgement.

    Attributes:
        passed: Whether the solution passed.
        feedback: What went wrong, for the model.
        hints: What the kernel knows about it.
        check: The check's name. The agent fills it in.
        tests: The result of each test, if the check ran tests.
    """

    passed: bool
    feedback: str = ""
    hints: str = ""
    check: str = ""
    tests: tuple[TestResult, ...] = ()


@dataclass
class Attempt:
    """One reply of the model, and what became of it.

    Attributes:
        number: Counts from 1 within a run or a chat message.
        candidate: Counts from 1 among the replies with the same number.
        reply: What the model wrote.
        solution: The program in the reply, if there was one.
        verdicts: One for each check, up to the first that failed.
        result: The result of the program's cell, if it ran.
        usage: The tokens of this reply.
        rolled_back: Whether it was undone, and nothing that it did remains.
        rollback_error: What remains of it, or why there was no rollback, if it should have been undone.
        state_lost: Whether the kernel lost its variables, as in a crash, and did not get them back.
        repeated: Whether the same code had failed earlier in the run.
        changes: What it did to variables and files, before any rollback. None if it did not run, and in `grade`.
        files_rolled_back: Whether the files that it wrote were all put back.
        warnings: What is doubtful although no check failed, such as lost data, and what a rollback set aside.
        value: The value that `returns=` asked for, if this attempt gave one.
        report: The report of its rollback, if there was one and the executor gives reports.
    """

    number: int = 1
    candidate: int = 1
    reply: str = field(default="", repr=False)
    solution: Solution | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    result: ExecutionResult | None = field(default=None, repr=False)
    usage: Usage = field(default_factory=Usage, repr=False)
    rolled_back: bool = False
    rollback_error: str | None = None
    state_lost: bool = False
    repeated: bool = False
    changes: Changes | None = field(default=None, repr=False)
    files_rolled_back: bool = field(default=False, repr=False)
    warnings: list[str] = field(default_factory=list)
    value: Any = field(default=None, repr=False, compare=False)
    report: RestoreReport | None = field(default=None, repr=False)

    @property
    def passed(self) -> bool:
        """Whether it passed every check that is more than advice."""
        return all(verdict.passed or verdict.check in ADVICE for verdict in self.verdicts)

    @property
    def failure(self) -> Verdict | None:
        """The first verdict that is no pass, even if it is only advice."""
        return next((verdict for verdict in self.verdicts if not verdict.passed), None)

    @property
    def tests(self) -> tuple[TestResult, ...]:
        """The results of the caller's tests."""
        return next((verdict.tests for verdict in self.verdicts if verdict.check == "tests"), ())


def has_value(attempt: Attempt) -> bool:
    """Whether the attempt gave a value of the type that was asked for, which may be None."""
    return any(verdict.check == "value" and verdict.passed for verdict in attempt.verdicts)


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
    """The outcome of a question.

    Attributes:
        question: What was asked.
        stop_reason: Why the run ended.
        best: The attempt that passed, or else the one that got furthest. None if there was none.
        attempts: All of them, in order.
        usage: The tokens of all the replies.
        value: What `returns=` asked for, as the code computed it. None if the run failed.
        warnings: A sentence for each reason to doubt the result, and for each thing that was not undone.
    """

    question: str
    stop_reason: StopReason
    best: Attempt | None
    attempts: list[Attempt] = field(repr=False)
    usage: Usage
    _earlier: tuple[str, ...] = field(default=(), repr=False)
    """The cells that the conversation had kept before, on which the solution may build."""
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
        from langcode.agent._rendering.display import show_run

        show_run(self)


@dataclass
class ChatReply:
    """The answer to a chat message.

    Attributes:
        answer: The model's prose. With `returns=`, the value as text.
        stop_reason: Why the turn ended.
        attempts: The cells that the model ran to reach the answer.
        usage: The tokens of all the replies.
        value: What `returns=` asked for, as the code computed it. None if the agent failed.
        unsupported: The numbers in `answer`, as written, that nothing computed and no question holds.
        warnings: A sentence for each other reason to doubt the answer, and for each thing that was not undone.
    """

    answer: str
    stop_reason: StopReason
    attempts: list[Attempt] = field(repr=False)
    usage: Usage
    value: Any = field(default=None, compare=False)
    unsupported: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def success(self) -> bool:
        """Whether the stop reason is "passed"."""
        return self.stop_reason == "passed"

    @property
    def images(self) -> list[ImageString]:
        """The plots of the cells that worked."""
        return [
            image for each in self.attempts if each.passed and each.result for image in each.result.images
        ]

    def _ipython_display_(self) -> None:
        from langcode.agent._rendering.display import show_reply

        show_reply(self)
