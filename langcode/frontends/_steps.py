"""Runs the code that another framework's agent writes. Each *step* of that agent is one cell.

`FrameworkSteps` serves agents that call a `run_code` tool (pydantic-ai, deepagents). `CodeSteps` serves agents whose
every reply is code, and which call their tools from that code (smolagents, DSPy). Its kernel side is
`_kernel/frameworks/steps.py`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any

import anyio

from langcode._kernel.frameworks.steps import VALUE_KEY
from langcode._support.arguments import Duration, from_seconds, to_seconds
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import call_user
from langcode.errors import CellTimeoutError, CheckpointError, UsageTypeError
from langcode.frontends._code_tool import (
    DEFAULT_TIMEOUT,
    checkpoint_for_undo,
    describe_restore,
    run_to_result,
)
from langcode.jupyter import AsyncJupyter, Checkpoint, ExecutionResult, Jupyter

_PREPARE_TIMEOUT = timedelta(minutes=1)


class FrameworkSteps:
    """Runs an agent's steps on a session. With `rollback`, a step that fails is undone.

    Attributes:
        jupyter: The session, in its async form.
        seconds: The timeout of a step.
    """

    def __init__(self, jupyter: Jupyter | AsyncJupyter, rollback: bool, timeout: Duration | None) -> None:
        if not isinstance(jupyter, Jupyter | AsyncJupyter):
            raise UsageTypeError(
                f"Pass an open session, such as Jupyter.local() or one from pool.acquire(), not {jupyter!r:.80}."
            )
        self.jupyter = jupyter.as_async()
        self.seconds = to_seconds(timeout or jupyter.timeout or DEFAULT_TIMEOUT)
        self._rollback = rollback
        is_overridden = isinstance(jupyter, Jupyter) and type(jupyter).run_cell is not Jupyter.run_cell
        self._own_run_cell = jupyter.run_cell if is_overridden else None
        """The `run_cell` of a user's subclass of `Jupyter`, which the async form would skip."""

    async def run(self, code: str) -> ExecutionResult:
        """Run one step. A timeout is returned as a result.

        With `rollback`, the text of a failed result ends with a note that says whether the step was undone.
        """
        if not self._rollback:
            return await self._run_cell(self.jupyter, code)
        async with self.jupyter.hold() as held:
            try:
                point = await checkpoint_for_undo(held, provisional=True)
            except CheckpointError as error:
                result = await self._run_cell(held, code)
                if result.error:
                    return _with_note(result, f"This step was not rolled back. {error}")
                return result
            try:
                result = await self._run_cell(held, code)
                return await _undo(held, point, result) if result.error else result
            finally:
                await point.aclose()

    async def _run_cell(self, jupyter: AsyncJupyter, code: str) -> ExecutionResult:
        timeout = self.seconds and from_seconds(self.seconds)
        if self._own_run_cell is None:
            return await run_to_result(jupyter, code, timeout)
        # The hold ensures that the cell which a cancellation stops is this one, and not another caller's.
        async with jupyter.hold() as held:
            try:
                with held.lend():
                    result: ExecutionResult = await call_user(self._own_run_cell, code, timeout=timeout)
            except CellTimeoutError as error:
                result = error.result
            except anyio.get_cancelled_exc_class():
                held.stop_execution()
                raise
        return result


async def _undo(held: AsyncJupyter, point: Checkpoint, result: ExecutionResult) -> ExecutionResult:
    """Restore the checkpoint, and return the failed step's result with a note on how that went."""
    try:
        report = await held.restore(point)
    except CheckpointError as error:
        return _with_note(result, f"This step was not rolled back. {error}")
    outcome = "then rolled back" if report.complete else "not fully rolled back"
    note = f"This step was {outcome}. {describe_restore(point, report)}"
    return dataclasses.replace(_with_note(result, note), state_lost=False)


def _with_note(result: ExecutionResult, note: str) -> ExecutionResult:
    return dataclasses.replace(result, text=f"{result.text.rstrip()}\n[{note}]")


@dataclasses.dataclass
class StepResult:
    """The outcome of `CodeSteps.step`.

    Attributes:
        result: The cell's result.
        output: The cell's text, without the value of its last expression.
        value: The final answer if there is one, and otherwise the value of the last expression. That value is
            given as its printed text if it is large or cannot be JSON.
        is_final: Whether the code gave a final answer.
    """

    result: ExecutionResult
    output: str
    value: Any = None
    is_final: bool = False


class CodeSteps(FrameworkSteps):
    """Runs the steps of an agent whose code calls its tools as functions.

    Args:
        jupyter: The session to run them on.
        rollback: Whether to undo a step that fails.
        timeout: For each step. Default: the session's, or else a minute.
        final: The tool that the code calls to give its final answer, such as "final_answer".
        read_only: Other tools that change nothing, so that a step which called them can still be fully undone.
    """

    def __init__(
        self,
        jupyter: Jupyter | AsyncJupyter,
        rollback: bool,
        timeout: Duration | None,
        final: str,
        read_only: Collection[str] = (),
    ) -> None:
        super().__init__(jupyter, rollback, timeout)
        self._final, self._read_only = final, {final, *read_only}
        self._tools: dict[str, tuple[Callable[..., Any], str]] = {}
        self._answers: list[Any] = []
        self._is_ready = False

    async def set_tools(self, tools: Mapping[str, tuple[Callable[..., Any], str]]) -> None:
        """Replace the tools. Each is a function and its description. The function checks its own arguments."""
        for name in self._tools.keys() - tools.keys():
            await self.jupyter.withdraw(name)
        self._tools, self._is_ready = dict(tools), False

    async def step(self, code: str) -> StepResult:
        """Run one step, and find its final answer or the value of its last expression."""
        if not self._is_ready:
            await self._prepare()
        self._answers = []
        result = await self.run(code)
        # After a timeout, a stop or a crash, the kernel may be a new one, which needs to be prepared again.
        self._is_ready = result.status in ("ok", "error") and not result.state_lost
        if result.error:
            return StepResult(result, result.text)
        if self._answers:
            return StepResult(result, result.text, self._answers[0], is_final=True)
        last = next((event for event in result.events if event.msg_type == "execute_result"), None)
        if last is None:
            return StepResult(result, result.text)
        value = shown = str(last.data.get("text/plain", ""))
        with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
            value = json.loads(last.metadata[VALUE_KEY])
        return StepResult(result, result.text.rstrip().removesuffix(shown), value)

    async def _prepare(self) -> None:
        """Expose the tools, and have the kernel end a cell when it calls the final one."""
        for name, (function, description) in self._tools.items():
            call = self._for_cells(name, function, description)
            await self.jupyter.expose(call, name, read_only=name in self._read_only)
        prepare = KernelCall(kernel_side.frameworks.steps.prepare, tools=list(self._tools), final=self._final)
        await prepare.run(lambda expression: self.jupyter.evaluate(expression, _PREPARE_TIMEOUT))

    def _for_cells(self, name: str, function: Callable[..., Any], description: str) -> Callable[..., Any]:
        """Wrap a tool for `expose`. The final tool's value is kept here, and is not sent back to the kernel."""

        def call(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            if name != self._final:
                return value
            self._answers.append(value)
            return None

        call.__doc__ = description
        return call
