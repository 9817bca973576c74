"""Cells that may run for longer than the request that started them."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from typing import Any

import anyio
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, ImageContent, TextContent

from langcode._support.loops import Job, Loop, wait
from langcode._support.terminal import without_codes
from langcode.errors import UsageError
from langcode.frontends._code_tool import for_model
from langcode.jupyter import ExecutionResult

MAX_CELLS = 32
_PROGRESS_SECONDS = 0.25
_HEARTBEAT_SECONDS = 5
_TAIL_CHARS = 2000


class RunningCell:
    """A cell whose result the client has not had yet. `work` runs it, and may replace `stop`."""

    def __init__(self, number: int, work: Callable[[RunningCell], Awaitable[CallToolResult]]) -> None:
        self.number, self.started = number, time.monotonic()
        self.tail = ""
        self.has_outlasted_its_call = False
        self.job = Job(Loop.current(), lambda: work(self))
        self.stop: Callable[[], None] = self.job.cancel

    def add(self, printed: str) -> None:
        self.tail = (self.tail + printed[-_TAIL_CHARS:])[-_TAIL_CHARS:]


class Cells:
    """One client's cells. A call waits `seconds` for its cell, and then answers that it still runs."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._cells: dict[int, RunningCell] = {}
        self._numbers = itertools.count(1)

    @property
    def running(self) -> list[RunningCell]:
        return [cell for cell in self._cells.values() if not cell.job.future.done()]

    def refuse_if_busy(self) -> None:
        """For a tool that would wait behind a long cell until the client gave up."""
        for cell in self.running:
            if cell.has_outlasted_its_call:
                raise UsageError(f"Cell {cell.number} is still running. Call wait or stop first.")

    async def start(
        self, work: Callable[[RunningCell], Awaitable[CallToolResult]], context: Context[Any, Any]
    ) -> CallToolResult:
        """Cancelling this call stops the cell."""
        if len(self.running) >= MAX_CELLS:
            raise UsageError(f"{MAX_CELLS} cells are running or waiting. Call wait or stop first.")
        for ended in [cell for cell in self._cells.values() if cell.job.future.done()][:-MAX_CELLS]:
            del self._cells[ended.number]
        number = next(self._numbers)
        cell = self._cells[number] = RunningCell(number, work)
        try:
            return await self._result_of(cell, context)
        except anyio.get_cancelled_exc_class():
            cell.stop()
            self._cells.pop(number, None)
            raise

    async def wait(self, number: int | None, context: Context[Any, Any]) -> CallToolResult:
        chosen = min(self._cells, default=None) if number is None else number
        if chosen is None or chosen not in self._cells:
            known = ", ".join(map(str, self._cells)) or "none"
            raise UsageError(f"There is no such cell to wait for. Those without a result yet: {known}.")
        return await self._result_of(self._cells[chosen], context)

    async def stop(self, context: Context[Any, Any]) -> CallToolResult:
        running = self.stop_all()
        results = [await self._result_of(cell, context) for cell in running]
        content = [part for result in results for part in result.content]
        return CallToolResult(content=content or [TextContent(text="No cell is running.")])

    def stop_all(self) -> list[RunningCell]:
        """The last first, so that none that waits gets to begin."""
        running = self.running
        for cell in reversed(running):
            cell.stop()
        return running

    async def _result_of(self, cell: RunningCell, context: Context[Any, Any]) -> CallToolResult:
        with anyio.move_on_after(self._seconds):
            async with anyio.create_task_group() as group:
                group.start_soon(_report_progress, cell, context)
                with contextlib.suppress(Exception):  # It is raised below, outside an ExceptionGroup.
                    await wait(cell.job.future)
                group.cancel_scope.cancel()
        if cell.job.future.done():
            self._cells.pop(cell.number, None)
            try:
                return cell.job.future.result()
            except CancelledError:
                return CallToolResult(content=[TextContent(text="[The cell was stopped.]")], is_error=True)
        cell.has_outlasted_its_call = True
        first = self.running[0]
        state = "is still running" if first is cell else f"is waiting behind cell {first.number}"
        printed = without_codes(cell.tail).strip()
        text = (
            f"[Cell {cell.number} {state}, after {time.monotonic() - cell.started:.0f} s. "
            f"Call wait(cell={cell.number}) for its result, or stop.]"
        )
        return CallToolResult(
            content=[TextContent(text=text + (printed and f"\nIts latest output:\n{printed}"))]
        )


def as_tool_result(result: ExecutionResult, remark: str = "") -> CallToolResult:
    text, images = for_model(result)
    pictures = [ImageContent(data=image.content, mime_type=image.mime_type) for image in images]
    return CallToolResult(content=[TextContent(text=text + remark), *pictures], is_error=result.error)


async def _report_progress(cell: RunningCell, context: Context[Any, Any]) -> None:
    """The seconds so far, with the last line printed. It goes on in silence too, to keep clients waiting."""
    told_at, told = 0.0, ""
    while True:
        await anyio.sleep(_PROGRESS_SECONDS)
        seconds = time.monotonic() - cell.started
        line = without_codes(cell.tail).rstrip().rpartition("\n")[2]
        if line != told or seconds - told_at >= _HEARTBEAT_SECONDS:
            told_at, told = seconds, line
            await context.report_progress(round(seconds, 2), message=line or None)
