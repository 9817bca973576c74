"""A held session while one solution is checked on it. Everything that runs on it has the agent's timeout."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from langcode._concurrency import Emit
from langcode._durations import describe, from_seconds
from langcode.agent._events import AgentEvent
from langcode.agent._source import imported, names
from langcode.errors import CellTimeoutError, EvaluationError, NoAnswerError
from langcode.jupyter import AsyncJupyter, ExecutionResult, Jupyter
from langcode.jupyter.adapter import ExecutorAdapter
from langcode.jupyter.client import as_sync

_HINT_SECONDS = 10


class ProbeFailed(Exception):
    """The solution's code kept a probe from answering. The message is for the model."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


@dataclass
class Bench:
    jupyter: AsyncJupyter
    seconds: float
    emit: Emit[AgentEvent]
    result: ExecutionResult | None = None
    state_lost: bool = False

    def lend(self, *, is_async: bool) -> Jupyter | AsyncJupyter:
        """The session, for a user's check."""
        return self.jupyter if is_async else as_sync(self.jupyter)

    async def run(self, source: str) -> ExecutionResult:
        async with self.jupyter.stream_cell(source, timeout=from_seconds(self.seconds)) as stream:
            with contextlib.suppress(CellTimeoutError):
                async for event in stream:
                    await self.emit(event)
        self.result = stream.result
        self.state_lost |= self.result.state_lost
        return self.result

    async def probe(self, module: str, seconds: float | None = None, /, **arguments: Any) -> Any:
        """Call `main` of a module in `kernel/`, in the kernel."""
        seconds = seconds or self.seconds
        try:
            return await ExecutorAdapter(self.jupyter).call(
                f"agent.kernel.{module}:main", seconds, **arguments
            )
        except EvaluationError as error:
            raise ProbeFailed(f"{error.name}: {error.message}") from None
        except NoAnswerError as error:
            if error.timed_out:
                raise ProbeFailed(f"It did not finish in {describe(seconds)}.", timed_out=True) from None
            self.state_lost = True
            raise ProbeFailed(error.reason) from None

    async def hints(self, source: str) -> str:
        """What the kernel can add to its last exception, which came from this program."""
        program = {"imported": imported(source), "needed": sorted(names(source)[1])}
        try:
            return "\n".join(await self.probe("hints", _HINT_SECONDS, **program))
        except ProbeFailed:
            return ""
