"""What the checks of one attempt share: the kernel, the timeout, and what has happened in it so far."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, TypeVar

from langcode._support.arguments import describe
from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.streams import Emit, discard
from langcode.agent._events import AgentEvent
from langcode.agent._source import compared, imported, names
from langcode.errors import EvaluationError, NoAnswerError, SessionClosedError
from langcode.jupyter import ExecutionResult
from langcode.jupyter._adapter import ExecutorAdapter

T = TypeVar("T")

_HINT_SECONDS = 10


class KernelCallFailed(Exception):
    """One of the agent's kernel-side functions raised, timed out or lost its kernel. The model may be told."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


@dataclass
class CheckContext:
    """An executor on which everything runs within the agent's timeout.

    Attributes:
        executor: Where the code runs.
        seconds: The timeout of each cell and each test.
        emit: Takes the output of cells, and each verdict.
        stale: Variables to delete just before the solution runs.
        result: The result of the solution's cell, once it has run.
        state_lost: Whether the kernel has lost its variables.
        value: The validated value that the caller asked for, once it has been read.
    """

    executor: ExecutorAdapter
    seconds: float
    emit: Emit[AgentEvent] = discard
    stale: list[str] = field(default_factory=list)
    result: ExecutionResult | None = None
    state_lost: bool = False
    value: Any = None

    async def run(self, source: str) -> ExecutionResult:
        """Run the solution's cell, watched as `_kernel/inspecting/cell.py` describes if the kernel allows that."""
        with contextlib.suppress(KernelCallFailed):
            source = str(
                await self.call(
                    Call(kernel_side.inspecting.cell.prepare, source, forget=self.stale), _HINT_SECONDS
                )
            )
        self.result = await self.executor.run_cell(source, self.seconds, self.emit)
        self.state_lost |= self.result.state_lost
        return self.result

    async def call(self, call: Call[T], seconds: float | None = None) -> T:
        """Call a kernel-side function. Raises `KernelCallFailed`."""
        seconds = seconds or self.seconds
        try:
            return await self.executor.call(call, seconds)
        except EvaluationError as error:
            raise KernelCallFailed(f"{error.name}: {error.message}") from None
        except NoAnswerError as error:
            self.state_lost |= error.state_lost
            reason = f"It did not finish in {describe(seconds)}." if error.timed_out else error.reason
            raise KernelCallFailed(reason, timed_out=error.timed_out) from None

    async def hints(self, source: str) -> str:
        """What the kernel can add to its last exception, which came from this program."""
        call = Call(
            kernel_side.inspecting.hints.for_last_error, imported(source), needed=sorted(names(source)[1])
        )
        try:
            return "\n".join(await self.call(call, _HINT_SECONDS))
        except KernelCallFailed:
            return ""

    async def lost_data(self) -> list[str]:
        """A sentence for each call in the solution's cell that lost much of a table."""
        try:
            return (
                list(map(str, await self.call(Call(kernel_side.inspecting.cell.lost_data), _HINT_SECONDS)))
                if self.result
                else []
            )
        except KernelCallFailed:
            return []

    async def without_library_objects(self, names: list[str]) -> list[str]:
        """The names, less those of clients and the like, whose insides change with any use and are no data."""
        found = []
        if names:
            with contextlib.suppress(KernelCallFailed, SessionClosedError):
                found = await self.call(
                    Call(kernel_side.inspecting.survey.library_objects, names), _HINT_SECONDS
                )
        return [name for name in names if name not in found]

    async def void_comparisons(self, source: str) -> list[str]:
        """A sentence for each NaN that the program compared, which gives a plausible False and no error."""
        found = []
        if self.result and (variables := compared(source)):
            with contextlib.suppress(KernelCallFailed):
                found = await self.call(Call(kernel_side.inspecting.cell.nans, variables), _HINT_SECONDS)
        return [f"`{name}` is NaN, so comparing it tells nothing. The data may have gaps." for name in found]
