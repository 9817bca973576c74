"""Previews: a cell is run and undone, and its outcome is kept as a checkpoint that the caller may take."""

from __future__ import annotations

import dataclasses
from typing import Self

import anyio

from langcode.errors import CheckpointError
from langcode.jupyter._report import RestoreReport, list_reasons
from langcode.jupyter.changes._records import Changes
from langcode.jupyter.changes._snapshot import changes_since, take_snapshot
from langcode.jupyter.client._checkpoint import Checkpoint, state_of, take_checkpoint
from langcode.jupyter.client._handle import Handle
from langcode.jupyter.output._events import ExecutionResult
from langcode.jupyter.session._cell import Cell
from langcode.jupyter.session._session import Session

_BEYOND_A_COPY = (
    "Changes inside modules, and any threads or processes that the cell started, are not undone here."
)


@dataclasses.dataclass
class Outcome:
    """What came of a previewed cell."""

    result: ExecutionResult
    changes: Changes
    report: RestoreReport
    after: Checkpoint | str
    """The state that the cell left, or why there is none."""
    version: int


async def try_cell(session: Session, cell: Cell, *, files: bool, force: bool) -> Outcome:
    """Run a cell in the session's turn, and go back to the state before it, whatever happens."""
    with (
        session.finishing_before_close(cell),
        await take_checkpoint(session, exact=False, force=False, files=files) as before,
    ):
        start = state_of(before)
        snapshot = await take_snapshot(session.call, cell.code, session, start.files)
        session.undo_point = start
        try:
            result = await session.run_now(cell)
            after: Checkpoint | str = "The cell's kernel was lost, so it left no state."
            changes, lost = Changes(unknown=("The cell could not be stopped.",)), dict[str, str]()
            if cell.lost_its_kernel or not cell.is_stuck:
                changes = await changes_since(snapshot, session.call, session)
            if cell.loss is None and not cell.is_stuck:
                after, lost = await _keep_outcome(session, before)
        finally:
            with anyio.CancelScope(shield=True):
                session.undo_point = None
                report = await session.restore(start)
    remarks = [
        after if isinstance(after, str) else "",
        "" if before.exact else _BEYOND_A_COPY,
        str(report),
        f"These could not be copied, so a commit would lack them: {list_reasons(lost)}." if lost else "",
    ]
    unknown = [sentence for sentence in (*changes.unknown, *remarks) if sentence]
    unknown = [each for each in unknown if not any(each != other and each in other for other in unknown)]
    return Outcome(
        result,
        dataclasses.replace(changes, unknown=tuple(dict.fromkeys(unknown))),
        report,
        after,
        session.version,
    )


async def _keep_outcome(session: Session, before: Checkpoint) -> tuple[Checkpoint | str, dict[str, str]]:
    """Also returns the variables that a commit would lack. A file that the cell left open must close, to go back."""
    try:
        after = await take_checkpoint(session, exact=False, force=False, files=before.covers_files)
    except CheckpointError as error:
        return str(error), {}
    if not after.uncopied:
        return after, {}
    copy, earlier = (getattr(state_of(point).variables, "name", None) for point in (after, before))
    dropped = await session.call(
        "jupyter.kernel.copying.holding:hold_only_earlier", {"copy": copy, "earlier": earlier}
    )
    return after, {name: reason for name, reason in after.uncopied.items() if name in dropped}


class _Preview:
    result: ExecutionResult
    """The cell's output, and how it ended. A timeout is a result here."""
    changes: Changes
    """What the cell changed."""
    report: RestoreReport
    """What could not be undone after the cell."""

    def __init__(self, jupyter: Handle, outcome: Outcome) -> None:
        self.result, self.changes, self.report = outcome.result, outcome.changes, outcome.report
        self._jupyter, self._after, self._version = jupyter, outcome.after, outcome.version

    def discard(self) -> None:
        """Free the kept outcome. The session needs nothing: it is as it was. This never blocks."""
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

        display(*[self.result] * bool(self.result.text), self.changes)


class Preview(_Preview):
    """What a cell would do. Leaving its `with` block discards it, unless it was committed."""

    def commit(self) -> RestoreReport:
        """Give the session the state that the cell left, without running it again.

        Returns:
            What could not be taken over, such as a file that someone has edited since.

        Raises:
            CheckpointError: If the session has run or restored anything since, or the cell's kernel was lost.
        """
        return self._jupyter._run(self._commit)


class AsyncPreview(_Preview):
    """`Preview` for asyncio and trio. It works in `with` and in `async with`."""

    async def commit(self) -> RestoreReport:
        """Give the session the state that the cell left, without running it again."""
        return await self._jupyter._arun(self._commit)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.discard()
