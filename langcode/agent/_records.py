"""The record of an attempt: the program that the model wrote, and the verdicts that the checks gave."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from langcode.agent._source import split_imports
from langcode.jupyter import Changes, ExecutionResult, RestoreReport
from langcode.models import Usage

StopReason = Literal["passed", "max_attempts", "repeated", "rejected", "budget", "stopped", "not_undone"]

MODEL_TESTS = "model_tests"
"""The name on the verdict of the tests that the model wrote itself."""
DOUBTS = "doubts"
"""The name on the verdict that sends a value back to the model, because a check warned about it."""
ADVICE = (MODEL_TESTS, DOUBTS)
"""The verdicts that may themselves be wrong. Failing one makes the model try again, but never fails a run."""
NOT_RUN = "stopped"
"""The name on the verdict of a program that was skipped, or whose checks were cut short."""
VOTE = "vote"
"""The name on the verdict of a candidate that passed its checks, when another was chosen."""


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
        """Make a solution from a program's source, with the imports at its top in `imports` and the rest in `code`."""
        imports, code = split_imports(source.replace("\r\n", "\n"))
        return cls(prefix=prefix, imports=imports, code=code)


@dataclass(frozen=True)
class TestResult:
    """How one test went.

    Attributes:
        name: The test's name, or the source of a bare assert.
        status: "failed" if an assertion was false, and "error" for any other exception. "skipped" if the test
            could not be started, as after a crash of the kernel.
        message: What went wrong.
        actual: The repr of the value that the code gave, when a comparison failed.
        expected: The repr of the value that the test expected.
        ran: False for a test that was never started. A test that its author marked to be skipped has the
            status "passed" with `ran` false, unless no test ran at all.
    """

    __test__ = False  # pytest would take it for a class of tests, because of its name.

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
    """What one check found. A check of your own may return one.

    Attributes:
        passed: Whether the solution passed the check.
        feedback: What went wrong. The model reads this.
        hints: Facts from the kernel that may help the model, such as the columns that a table really has.
        check: The check's name. The agent fills it in.
        tests: The result of each test, if the check ran tests.
        warnings: Reasons to doubt the result that do not fail it, each as a sentence. If the attempt passes, they
            are added to its `warnings`, like those of the built-in checks.
    """

    passed: bool
    feedback: str = ""
    hints: str = ""
    check: str = ""
    tests: tuple[TestResult, ...] = ()
    warnings: Annotated[tuple[str, ...], Field(exclude_if=lambda warnings: not warnings)] = ()


@dataclass
class Attempt:
    """One reply of the model, with the outcome of checking its program.

    Attributes:
        number: Counts from 1 within a run or a chat message.
        candidate: With `candidates=`, counts from 1 among the attempts that have the same number.
        reply: What the model wrote.
        solution: The program in the reply, if there was one.
        verdicts: The verdicts of the checks, up to the first that failed. Built-in checks that only warn give
            none.
        result: The result of the program's cell, if it ran.
        usage: The tokens of this reply.
        rolled_back: Whether the attempt was undone, so that nothing of it remains.
        rollback_error: If the attempt should have been undone and was not, what remains of it or why.
        state_lost: Whether the kernel lost its variables, as in a crash, and did not get them back.
        repeated: Whether an earlier attempt failed with the same code, or failed in the same way as this one.
        changes: What the program did to variables and files, before any rollback. None if it did not run. In
            `grade`, also None unless `checks` names a built-in check that warns.
        files_rolled_back: Whether the files that the program wrote were all put back.
        warnings: Reasons to doubt the result although no check failed, such as lost data. If a rollback moved
            someone else's version of a file aside, a warning says where that is.
        value: The value that `returns=` asked for, if this attempt gave one.
        report: The report of the rollback, if there was one and the executor gives reports.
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
        """Whether the attempt passed. Failing the model's own tests, or giving a doubtful value, does not count."""
        return all(verdict.passed or verdict.check in ADVICE for verdict in self.verdicts)

    @property
    def failure(self) -> Verdict | None:
        """The first verdict that failed. An attempt that `passed` can have one, such as for the model's own tests."""
        return next((verdict for verdict in self.verdicts if not verdict.passed), None)

    @property
    def tests(self) -> tuple[TestResult, ...]:
        """The result of each test in `tests=`. The model's own tests are not included."""
        return next((verdict.tests for verdict in self.verdicts if verdict.check == "tests"), ())


def has_value(attempt: Attempt) -> bool:
    """Whether the attempt gave a value for `returns=`. `attempt.value` cannot tell, since None may be that value."""
    return any(verdict.check == "value" and verdict.passed for verdict in attempt.verdicts)


def was_judged(attempt: Attempt) -> bool:
    """Whether the attempt's outcome says anything about its reply. It does not if another candidate was chosen."""
    return not any(verdict.check in (NOT_RUN, VOTE) for verdict in attempt.verdicts)


def progress(attempt: Attempt) -> tuple[bool, bool, int, int]:
    """A sort key that is greater for an attempt that got further through its checks and tests."""
    return (
        attempt.passed,
        attempt.solution is not None,
        sum(verdict.passed for verdict in attempt.verdicts),
        sum(test.passed for verdict in attempt.verdicts for test in verdict.tests),
    )
