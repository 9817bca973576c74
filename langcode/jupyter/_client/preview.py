"""Previews. A cell is run and then undone, and the state that it left is kept as a checkpoint for `commit`."""

from __future__ import annotations

import dataclasses
from typing import Self

import anyio

from langcode.errors import CheckpointError
from langcode.jupyter._changes import Changes
from langcode.jupyter._client.checkpoint import Checkpoint, state_of, take_checkpoint
from langcode.jupyter._client.handle import Handle
from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._report import RestoreReport, list_reasons
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.session import Session
from langcode.jupyter._snapshot import Snapshot, changes_since, take_snapshot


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


async def try_cell(session: Session, cell: Cell, *, files: bool, force: bool) -> PreviewOutcome:
    """Run a cell in the session's turn, and go back to the state before it, whatever happens."""
    with session.finishing_before_close(cell):
        before = await session.begin_trial(cell.code, files=files, force=force)
        try:
            with session.recovery.deferred():
                snapshot = await take_snapshot(session.kernels.call, cell.code, session, before)
                result = await session.run_now(cell)
                changes, after = await _look_at_outcome(session, cell, snapshot)
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    report = await session.restore(before)
                finally:
                    await session.checkpoints.release(before)
                    await session.files.drop_waiting_marks()
    remarks = [*changes.unknown, str(dataclasses.replace(report, remaining=())), *report.remaining]
    if isinstance(after, str):
        remarks.append(after)
    elif lost := {name: why for name, why in after.uncopied.items() if name not in before.uncopied}:
        remarks.append(f"These could not be copied, so a commit would lack them: {list_reasons(lost)}.")
    changes = dataclasses.replace(changes, unknown=tuple(dict.fromkeys(filter(None, remarks))))
    return PreviewOutcome(result, changes, report, after, session.version, before.was_refused)


async def _look_at_outcome(
    session: Session, cell: Cell, snapshot: Snapshot
) -> tuple[Changes, Checkpoint | str]:
    """Return what the cell changed, and a checkpoint of the state that it left (or the reason why there is none)."""
    if cell.lost_its_kernel:
        snapshot = dataclasses.replace(snapshot, refusal="The kernel was lost.")
    elif cell.is_stuck:
        return Changes(unknown=("The cell could not be stopped.",)), "The cell could not be stopped."
    changes = await changes_since(snapshot, session.kernels.call, session)
    if cell.loss is not None or cell.lost_its_kernel:
        return changes, "The cell's kernel was lost, so it left no state."
    await session.guard.stop()
    try:
        return changes, await take_checkpoint(session, files=snapshot.files is not None)
    except CheckpointError as error:
        return changes, str(error)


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
