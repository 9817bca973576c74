"""What the checks of one attempt share: the kernel, the timeout, and what the earlier checks found."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from langcode._support.arguments import describe
from langcode._support.kernel_calls import KernelCall, QuickCalls, kernel_side
from langcode._support.streams import Emit, discard
from langcode.agent._checks.returns import Returns
from langcode.agent._events import AgentEvent
from langcode.agent._source import imported, needed_names
from langcode.errors import EvaluationError, NoAnswerError, SessionClosedError
from langcode.jupyter import Changes, ExecutionResult
from langcode.jupyter._adapter import ExecutorAdapter

T = TypeVar("T")

_ASK_SECONDS = 10


class KernelCallFailed(Exception):
    """A kernel-side function raised an exception, timed out or lost its kernel. The message suits the model."""


@dataclass
class CheckContext:
    """Gives checks the kernel, with a time limit on everything, and passes results from one check to the next.

    Attributes:
        executor: Where the code runs.
        seconds: The timeout of each cell and each test.
        emit: Takes the cell's output, and each verdict.
        returns: The type of value that the caller asked for, if any.
        searchable_tools: The names of the tools, if there are so many that the model has to search them.
        check_names: The built-in checks in use. The kernel watches the program only for these.
        question: What the caller asked.
        data_files: What the model was told about each data file that the question names.
        result: The result of the program's cell, once it has run.
        state_lost: Whether the kernel has lost its variables.
        value: The validated value for `returns=`, once it has been read.
        quick: The calls that go along with the next request. `expect` sets them.
    """

    executor: ExecutorAdapter
    seconds: float
    emit: Emit[AgentEvent] = discard
    returns: Returns | None = None
    searchable_tools: Collection[str] = ()
    check_names: Sequence[str] = ()
    question: str = ""
    data_files: Sequence[str] = ()
    result: ExecutionResult | None = None
    state_lost: bool = False
    value: Any = None
    quick: QuickCalls = field(default_factory=QuickCalls)
    _findings: dict[str, list[str]] | None = None

    def expect(self, calls: Iterable[KernelCall[Any] | None]) -> None:
        """Have these quick calls go along with the next request, and forget the answers to earlier ones."""
        self.quick = QuickCalls(filter(None, calls))

    async def snapshot(self, point: object, source: str) -> Any:
        """Note the state before the program runs. `point` is a checkpoint of that state, or None."""
        return await self.executor.snapshot(point, source, self.quick)

    async def changes(self, snapshot: Any) -> Changes:
        """Return what has changed since the snapshot."""
        changes = await self.executor.changes(snapshot, self.quick)
        self.state_lost |= self.quick.state_lost
        return changes

    def preparing_call(self, source: str) -> KernelCall[str]:
        """The call that `run` makes before the cell."""
        return KernelCall(
            kernel_side.inspecting.cell.prepare,
            source,
            self.returns.stale_variables(source) if self.returns else [],
            checks=self.check_names,
            needed=sorted(needed_names(source)),
            question=self.question,
            data_files=self.data_files,
        )

    async def run(self, source: str) -> ExecutionResult:
        """Run the program as a cell. If it can, the kernel watches it as `_kernel/inspecting/cell.py` describes."""
        code = str(await self.ask(self.preparing_call(source), source))
        self.result = await self.executor.run_cell(code, self.seconds, self.emit)
        self.state_lost |= self.result.state_lost
        self._findings = None
        return self.result

    def findings_call(self) -> KernelCall[dict[str, list[str]]] | None:
        """The call that `findings` would make now. One call serves all checks, and none is made before the cell."""
        is_due = self.result is not None and self._findings is None
        return KernelCall(kernel_side.inspecting.cell.findings) if is_due else None

    async def findings(self, check: str) -> list[str]:
        """Return the faults that the kernel saw for this check while the program ran."""
        if call := self.findings_call():
            found = await self.ask(call, {})
            self._findings = found if isinstance(found, dict) else {}
        return list(map(str, (self._findings or {}).get(check, ())))

    async def call(self, call: KernelCall[T], seconds: float | None = None) -> T:
        """Call a kernel-side function, by default within the agent's timeout. Raises `KernelCallFailed`."""
        seconds = seconds or self.seconds
        try:
            return await self.quick.call(lambda joined: self.executor.call(joined, seconds), call)
        except EvaluationError as error:
            raise KernelCallFailed(f"{error.name}: {error.message}") from None
        except NoAnswerError as error:
            self.state_lost |= error.state_lost
            reason = f"It did not finish in {describe(seconds)}." if error.timed_out else error.reason
            raise KernelCallFailed(reason) from None

    async def ask(self, call: KernelCall[T], default: T) -> T:
        """Call a kernel-side function that the agent can do without. Return `default` if it fails or is slow."""
        try:
            return await self.call(call, _ASK_SECONDS)
        except KernelCallFailed:
            return default

    async def hints(self, source: str) -> str:
        """Return what the kernel can say about the exception that this program has just raised."""
        needed = sorted(needed_names(source))
        call = KernelCall(kernel_side.inspecting.hints.for_last_error, imported(source), needed)
        return "\n".join(await self.ask(call, []))

    async def without_library_objects(self, names: list[str]) -> list[str]:
        """Drop the names of objects such as HTTP clients, which change with any use but hold no data of the user's."""
        found = []
        if names:
            with contextlib.suppress(SessionClosedError):
                found = await self.ask(KernelCall(kernel_side.inspecting.survey.library_objects, names), [])
        return [name for name in names if name not in found]
