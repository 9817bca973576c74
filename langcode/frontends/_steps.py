"""What the adapters of all frameworks share: a step of the framework's agent, as a cell that may be undone."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from langcode._kernel.frameworks.steps import VALUE_KEY
from langcode._support.arguments import Duration, to_seconds
from langcode._support.kernel_calls import Call, kernel_side
from langcode.errors import CheckpointError, UsageTypeError
from langcode.frontends._code_tool import DEFAULT_TIMEOUT
from langcode.frontends._undo import checkpoint_for_undo, describe_restore
from langcode.jupyter import AsyncJupyter, Checkpoint, ExecutionResult, Jupyter
from langcode.jupyter._adapter import ExecutorAdapter, release

QUERY_SECONDS = 60


class Steps:
    """Runs an agent's steps on a session. With `rollback`, a step that fails is undone."""

    def __init__(self, jupyter: Jupyter | AsyncJupyter, rollback: bool, timeout: Duration | None) -> None:
        if not isinstance(jupyter, Jupyter | AsyncJupyter):
            raise UsageTypeError(
                f"This takes an open session, such as Jupyter.local() or one from pool.acquire(), not {jupyter!r:.80}."
            )
        self.jupyter, self.adapter = jupyter.as_async(), ExecutorAdapter(jupyter)
        self.seconds = to_seconds(timeout or jupyter.timeout or DEFAULT_TIMEOUT)
        self._rollback = rollback

    async def run(self, code: str) -> ExecutionResult:
        """A timeout is a result. After a failure, its text says whether the step was undone."""
        if not self._rollback:
            return await self.adapter.run_cell(code, self.seconds)
        async with self.adapter.hold() as held:
            try:
                point = await checkpoint_for_undo(held, provisional=True)
            except CheckpointError as error:
                result = await held.run_cell(code, self.seconds)
                return (
                    _with_note(result, f"This step was not rolled back. {error}") if result.error else result
                )
            try:
                result = await held.run_cell(code, self.seconds)
                return await _undo(held, point, result) if result.error else result
            finally:
                await release(point)


async def _undo(held: ExecutorAdapter, point: Checkpoint, result: ExecutionResult) -> ExecutionResult:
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
    """How a step of an agent that answers in code ended.

    Attributes:
        result: The cell's result.
        output: Its text, without the value of the last expression.
        value: The final answer, or else that value: as data if it is plain, and otherwise as its text.
        is_final: Whether the code gave a final answer.
    """

    result: ExecutionResult
    output: str
    value: Any = None
    is_final: bool = False


class CodeSteps(Steps):
    """For agents whose code calls their tools, and ends the run by calling the tool named `final`.

    `read_only` names the framework's other tools that leave nothing to undo.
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
        """Replace the tools. Each comes with its description, and checks its own arguments."""
        for name in self._tools.keys() - tools.keys():
            await self.jupyter.withdraw(name)
        self._tools, self._is_ready = dict(tools), False

    async def step(self, code: str) -> StepResult:
        if not self._is_ready:
            await self._prepare()
        self._answers = []
        result = await self.run(code)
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
        for name, (function, description) in self._tools.items():
            call = self._for_cells(name, function, description)
            await self.jupyter.expose(call, name, read_only=name in self._read_only)
        names = list(self._tools)
        await self.adapter.call(
            Call(kernel_side.frameworks.steps.prepare, tools=names, final=self._final), QUERY_SECONDS
        )

    def _for_cells(self, name: str, function: Callable[..., Any], description: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            return self._answers.append(value) if name == self._final else value

        call.__doc__ = description
        return call
