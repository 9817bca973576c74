"""Lets a cell go on after the MCP call that started it has answered.

Many clients give up on a call after a minute. So each cell runs in a task of its own, and if it is slow, its call
answers that it is still running. The model then gets the result with the `wait` tool, or ends the cell with `stop`.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from typing import Any

import anyio
from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, TextContent

from langcode._support.loops import Job, Loop, wait
from langcode._support.terminal import without_codes
from langcode.errors import UsageError

MAX_CELLS = 32
_PROGRESS_SECONDS = 0.25
_HEARTBEAT_SECONDS = 5
_TAIL_CHARS = 2000


class RunningCell:
    """A cell whose result has not been sent to the client yet. Creating one starts `work`, which runs the cell.

    Attributes:
        number: What the model calls the cell.
        started: When it was submitted, by `time.monotonic`.
        tail: The end of what it has printed so far.
        has_outlasted_its_call: Whether the client has been told that the cell is still running.
        job: The task that runs `work`.
        stop: Stops the cell. By default it cancels the task. `work` may set a way that keeps the output.
    """

    def __init__(self, number: int, work: Callable[[RunningCell], Awaitable[CallToolResult]]) -> None:
        self.number, self.started = number, time.monotonic()
        self.tail = ""
        self.has_outlasted_its_call = False
        self.job = Job(Loop.current(), lambda: work(self))
        self.stop: Callable[[], None] = self.job.cancel

    def add_output(self, printed: str) -> None:
        self.tail = (self.tail + printed[-_TAIL_CHARS:])[-_TAIL_CHARS:]


class ClientCells:
    """One client's cells. A call waits up to `seconds` for its cell, and then answers that it is still running."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._cells: dict[int, RunningCell] = {}
        self._numbers = itertools.count(1)

    @property
    def running(self) -> list[RunningCell]:
        return [cell for cell in self._cells.values() if not cell.job.future.done()]

    def refuse_if_busy(self) -> None:
        """Raise if a slow cell is running. Other tools would otherwise wait behind it until the client gave up."""
        for cell in self.running:
            if cell.has_outlasted_its_call:
                raise UsageError(f"Cell {cell.number} is still running. Call wait or stop first.")

    async def start(
        self, work: Callable[[RunningCell], Awaitable[CallToolResult]], context: Context[Any, Any]
    ) -> CallToolResult:
        """Start a cell, and wait for it as `wait` does. Cancelling this call stops the cell."""
        if len(self.running) >= MAX_CELLS:
            raise UsageError(f"{MAX_CELLS} cells are running or waiting. Call wait or stop first.")
        # Results that the model never asks for must not pile up.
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
        """Return a cell's result, or a note that it is still running. With no number, wait for the oldest."""
        chosen = min(self._cells, default=None) if number is None else number
        if chosen is None or chosen not in self._cells:
            known = ", ".join(map(str, self._cells)) or "none"
            raise UsageError(f"There is no such cell to wait for. Cells that you can wait for: {known}.")
        return await self._result_of(self._cells[chosen], context)

    async def stop(self, context: Context[Any, Any]) -> CallToolResult:
        """Stop all cells, and return their output so far."""
        running = self.stop_all()
        results = [await self._result_of(cell, context) for cell in running]
        content = [part for result in results for part in result.content]
        return CallToolResult(content=content or [TextContent(text="No cell is running.")])

    def stop_all(self) -> list[RunningCell]:
        """Stop all cells, and return them. The newest is stopped first, so that no queued cell gets to start."""
        running = self.running
        for cell in reversed(running):
            cell.stop()
        return running

    async def _result_of(self, cell: RunningCell, context: Context[Any, Any]) -> CallToolResult:
        with anyio.move_on_after(self._seconds):
            async with anyio.create_task_group() as group:
                group.start_soon(_report_progress, cell, context)
                with contextlib.suppress(Exception):  # `result()` raises it below, without an ExceptionGroup.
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
        if printed:
            text += f"\nIts latest output:\n{printed}"
        return CallToolResult(content=[TextContent(text=text)])


async def _report_progress(cell: RunningCell, context: Context[Any, Any]) -> None:
    """Send progress notifications with the seconds so far and the cell's last printed line, until cancelled.

    They are sent even when the cell prints nothing, so that the client does not time out.
    """
    sent_at, sent_line = 0.0, ""
    while True:
        await anyio.sleep(_PROGRESS_SECONDS)
        seconds = time.monotonic() - cell.started
        line = without_codes(cell.tail).rstrip().rpartition("\n")[2]
        if line != sent_line or seconds - sent_at >= _HEARTBEAT_SECONDS:
            sent_at, sent_line = seconds, line
            await context.report_progress(round(seconds, 2), message=line or None)
