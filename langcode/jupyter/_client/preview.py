"""Previews. A cell is run and then undone, and the state that it left is kept as a checkpoint for `commit`."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Self

import anyio

from langcode._support.loops import Job, core
from langcode.errors import CheckpointError, UsageError
from langcode.jupyter._changes import Changes
from langcode.jupyter._client.cell_stream import AsyncCellStream, CellStream, EventHandler
from langcode.jupyter._client.checkpoint import Checkpoint, state_of, take_checkpoint
from langcode.jupyter._client.handle import Handle
from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._report import RestoreReport, list_reasons
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.session import Session
from langcode.jupyter._snapshot import Snapshot, VariableChanges, begin_changes, finish_changes, take_snapshot

_STUCK = "The cell could not be stopped."


@dataclasses.dataclass
class PreviewOutcome:
    """What came of a previewed cell."""

    result: ExecutionResult
    changes: Changes
    report: RestoreReport
    after: Checkpoint | str
    """A checkpoint of the state that the cell left, or a sentence that says why there is none."""
    version: int
    refused: bool


def run_preview(
    jupyter: Handle, cell: Cell, handler: EventHandler | None, *, files: bool, force: bool
) -> Preview:
    """Preview a cell, and call `handler` in this thread with each of its events."""
    if inspect.iscoroutinefunction(handler):
        raise UsageError("An async event_handler needs AsyncJupyter.")
    core.refuse_blocking()
    job = _start(jupyter, cell, files=files, force=force)
    try:
        for _ in CellStream(jupyter._queue, cell, handler, jupyter._owner, is_preview=True):
            pass
    except BaseException:
        job.unwind()
        raise
    return Preview(jupyter, job.future.result())


async def run_async_preview(
    jupyter: Handle, cell: Cell, handler: EventHandler | None, *, files: bool, force: bool
) -> AsyncPreview:
    """Preview a cell, and call `handler` in this task with each of its events."""
    job = _start(jupyter, cell, files=files, force=force)
    try:
        async for _ in AsyncCellStream(jupyter._queue, cell, handler, jupyter._owner, is_preview=True):
            pass
    except BaseException:
        job.cancel()
        raise
    return AsyncPreview(jupyter, job.future.result())


def _start(jupyter: Handle, cell: Cell, *, files: bool, force: bool) -> Job[PreviewOutcome]:
    """Start a preview on the core loop. The cell's stream ends only when the cell has been undone."""

    def end_stream(ended: Future[PreviewOutcome]) -> None:
        cell.mailbox.finish(ended.exception() or ended.result().result)

    queue = jupyter._queue
    job = Job(core, lambda: queue.in_turn(lambda session: try_cell(session, cell, files=files, force=force)))
    job.future.add_done_callback(end_stream)
    return job


async def try_cell(session: Session, cell: Cell, *, files: bool, force: bool) -> PreviewOutcome:
    """Run a cell in the session's turn, and go back to the state before it, whatever happens."""
    limits = session.settings.limits
    with session.finishing_before_close(cell):
        before = await session.begin_trial(cell.code, files=files, force=force)
        listing: asyncio.Future[Changes] | None = None
        try:
            try:
                with session.recovery.deferred():
                    snapshot = await take_snapshot(session.kernels.call, cell.code, session, before)
                    result = await session.run_now(cell)
                    listing = core.spawn(await _list_changes(session, cell, snapshot))
                    # The listing may start a kernel, which must not take the room that the restore needs.
                    if limits.processes or limits.total_memory_bytes:
                        await listing
                    after = await _keep_outcome(session, cell, files=before.files is not None)
            finally:
                with anyio.CancelScope(shield=True):
                    report = await session.restore(before)
            changes = await listing
        finally:
            if listing is not None:
                listing.cancel()
            with anyio.CancelScope(shield=True):
                await _release(session, before)
    remarks = [*changes.unknown, str(dataclasses.replace(report, remaining=())), *report.remaining]
    if isinstance(after, str):
        remarks.append(after)
    elif lost := {name: why for name, why in after.uncopied.items() if name not in before.uncopied}:
        remarks.append(f"These could not be copied, so a commit would lack them: {list_reasons(lost)}.")
    changes = dataclasses.replace(changes, unknown=tuple(dict.fromkeys(filter(None, remarks))))
    return PreviewOutcome(result, changes, report, after, session.version, before.was_refused)


async def _list_changes(session: Session, cell: Cell, snapshot: Snapshot) -> Awaitable[Changes]:
    """Look at what the cell changed. What is returned does the rest, and can run while the cell is undone."""
    if cell.lost_its_kernel:
        snapshot = dataclasses.replace(snapshot, refusal="The kernel was lost.")
    elif cell.is_stuck:
        return finish_changes(snapshot, VariableChanges([], []), Changes(unknown=(_STUCK,)))
    return finish_changes(snapshot, *await begin_changes(snapshot, session.kernels.call, session))


async def _keep_outcome(session: Session, cell: Cell, *, files: bool) -> Checkpoint | str:
    """Return a checkpoint of the state that the cell left, or the reason why there is none."""
    if cell.is_stuck and not cell.lost_its_kernel:
        return _STUCK
    if cell.loss is not None or cell.lost_its_kernel:
        return "The cell's kernel was lost, so it left no state."
    await session.guard.stop()
    try:
        return await take_checkpoint(session, files=files)
    except CheckpointError as error:
        return str(error)


async def _release(session: Session, before: CheckpointState) -> None:
    """Release a trial's checkpoint. Its provisional mark must be gone at once, but its process may take its time."""
    try:
        await session.checkpoints.release_files(before)
    finally:
        core.spawn(session.checkpoints.release(before))
    await session.files.drop_waiting_marks()


class _SharedPreview:
    result: ExecutionResult
    """The cell's output, and how it ended. A timeout is a result here."""
    changes: Changes
    """What the cell changed."""
    report: RestoreReport
    """How the undo went. Unless it is `complete`, some of what the cell did remains."""
    refused: bool
    """Whether the cell was refused a call or a connection that `force=True` would let through."""

    def __init__(self, jupyter: Handle, outcome: PreviewOutcome) -> None:
        self.result, self.changes, self.report = outcome.result, outcome.changes, outcome.report
        self.refused = outcome.refused
        self._jupyter, self._after, self._version = jupyter, outcome.after, outcome.version

    @property
    def can_commit(self) -> bool:
        """False if the cell left no state, as when its kernel died, or once the preview is committed or discarded."""
        return isinstance(self._after, Checkpoint)

    def discard(self) -> None:
        """Give up the chance to commit, and free the state that was kept for it. This never blocks."""
        self._close("This preview has been discarded.")

    def _close(self, reason: str) -> None:
        if isinstance(self._after, Checkpoint):
            self._after.close()
            self._after = reason

    async def _commit(self, session: Session) -> RestoreReport:
        if isinstance(self._after, str):
            raise CheckpointError(f"There is nothing to commit. {self._after}")
        if session.version != self._version:
            raise CheckpointError(
                "The session has moved on since this preview, and a commit would undo that. Preview the code again."
            )
        report = await session.restore(state_of(self._after))
        self._close("This preview has been committed already.")
        return dataclasses.replace(report, uncopied={})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.result.text.rstrip(), str(self.changes)]))

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if self.result.text:
            display(self.result)
        display(self.changes)


class Preview(_SharedPreview):
    """What a cell would do. Leaving its `with` block discards it, unless it was committed."""

    def commit(self) -> RestoreReport:
        """Give the session the state that the cell left, without running it again.

        Returns:
            What could not be taken over, such as a file that someone has edited since.

        Raises:
            CheckpointError: If the session has run or restored anything since, or the cell's kernel was lost.
        """
        return self._jupyter._run(self._commit)


class AsyncPreview(_SharedPreview):
    """`Preview` for asyncio and trio. It works in `with` and in `async with`."""

    async def commit(self) -> RestoreReport:
        """Give the session the state that the cell left, without running it again."""
        return await self._jupyter._arun(self._commit)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.discard()
