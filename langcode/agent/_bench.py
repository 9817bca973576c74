"""A held session while one solution is checked on it. Everything that runs on it has the agent's timeout."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import anyio

from langcode._durations import Duration, describe, from_seconds
from langcode._streams import Emit
from langcode.agent._events import AgentEvent
from langcode.agent._source import imported, names
from langcode.errors import CellTimeoutError, KernelError, SessionClosedError
from langcode.jupyter import AsyncJupyter, ExecutionResult, Jupyter
from langcode.jupyter._cell import Cell
from langcode.jupyter._handle import Handle
from langcode.jupyter._query import QueryError

_HINT_SECONDS = 10


class ProbeFailed(Exception):
    """The solution's code kept a probe from answering. The message is for the model."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class _Timed(Handle):
    default_timeout: Duration | None = None

    def _cell(self, code: str, timeout: Duration | None, *args: Any, **kwargs: Any) -> Cell:
        return super()._cell(code, self.default_timeout if timeout is None else timeout, *args, **kwargs)


class _TimedJupyter(_Timed, Jupyter):
    pass


class _TimedAsyncJupyter(_Timed, AsyncJupyter):
    pass


@dataclass
class Bench:
    jupyter: AsyncJupyter
    seconds: float
    emit: Emit[AgentEvent]
    result: ExecutionResult | None = None
    state_lost: bool = False

    def lend(self, *, is_async: bool) -> Jupyter | AsyncJupyter:
        """The session, for a user's check."""
        lent = (_TimedAsyncJupyter if is_async else _TimedJupyter)._sharing(self.jupyter)
        lent.default_timeout = from_seconds(self.seconds)
        return lent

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
        source, seconds = _probe_source(module), seconds or self.seconds
        try:
            with anyio.move_on_after(seconds):
                return await self.jupyter._arun(
                    lambda session: session.query(source, {"given": arguments}, None)
                )
        except SessionClosedError:
            raise
        except QueryError as error:
            raise ProbeFailed(f"{error.name}: {error.message}") from None
        except KernelError as error:
            self.state_lost = True
            raise ProbeFailed(
                str(error).removeprefix("The kernel did not answer langcode's own request. ")
            ) from None
        raise ProbeFailed(f"It did not finish in {describe(seconds)}.", timed_out=True)

    async def hints(self, source: str) -> str:
        """What the kernel can add to its last exception, which came from this program."""
        program = {"imported": imported(source), "needed": sorted(names(source)[1])}
        try:
            return "\n".join(await self.probe("hints", _HINT_SECONDS, **program))
        except ProbeFailed:
            return ""


@functools.cache
def _probe_source(module: str) -> str:
    source = files("langcode.agent.kernel").joinpath(f"{module}.py").read_text("utf-8")
    return f"{source}\nresult = main(user_ns, **given)"
