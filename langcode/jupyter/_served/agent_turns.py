"""Gives an attached client, such as an agent, the notebook's kernel for one turn. `_session/sharing.py` is its side.

A turn waits among the notebook's requests, and is one step for `%undo`. During it the notebook's session does nothing,
and the client may replace the kernel, as by a restore. At the end, the session takes over the client's kernel. If the
owner presses stop or the client vanishes, the step is taken back instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import core
from langcode._support.text import clip
from langcode.errors import KernelError, LangcodeError
from langcode.jupyter._backends.control_stream import TurnEndedError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._served.lent_files import LentJournal
from langcode.jupyter._served.publishing import Publisher
from langcode.jupyter._served.step_changes import changed_files
from langcode.jupyter._served.steps import RunningStep, Steps
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.session import Session

_LABEL = "An agent's work"
_LABEL_CHARS = 60


@dataclasses.dataclass
class SharedNotebook:
    """What lending needs of the notebook.

    Attributes:
        options: The kernelspec's arguments for `Jupyter.local`.
        queue: Has a function called, with the session held, once the notebook has no request waiting.
    """

    session: Session
    options: dict[str, Any]
    steps: Steps
    publisher: Publisher
    queue: Callable[[Callable[[], Awaitable[None]]], None]

    def forget_copies(self, names: list[str]) -> None:
        """Have the kernel drop what it holds for the copies of a client that has left."""

        async def forget() -> None:
            with contextlib.suppress(LangcodeError):
                await self.session.kernels.call(KernelCall(kernel_side.copying.taking.release, copies=names))

        if names:
            self.queue(forget)


class AgentTurn:
    """One turn, from the client's request for it to its end.

    Attributes:
        has_begun: Whether the client has been given the kernel.
        cause: Why the turn is being taken back, if it is.
        outcome: Once it has been taken back: that cause, and how the undo went.
        version: That of the notebook's session, at the turn's end.
        files: The client's use of the notebook's journal in this turn, if it has made any.
    """

    def __init__(
        self,
        notebook: SharedNotebook,
        announce: Callable[[str], None],
        give_back: Callable[[], Kernel | None],
    ) -> None:
        """`give_back` takes the kernel that has the variables from the client. It returns None if there is none."""
        self._notebook, self._session = notebook, notebook.session
        self._announce, self._give_back = announce, give_back
        self.has_begun = self._has_changed = False
        self.cause: str | None = None
        self.outcome: str | None = None
        self.version = -1
        self.files: LentJournal | None = None
        self._label: str | None = None
        self._cell: Cell | None = None
        self._granted: asyncio.Future[tuple[Kernel, int]] = core.loop.create_future()
        self._is_released, self._is_over, self._is_quiet = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._is_quiet.set()

    async def begin(self) -> tuple[Kernel, int]:
        """Wait for the turn. Returns the notebook's kernel, and the version of its session."""
        self._notebook.queue(self._run)
        return await self._granted

    def end_early(self, cause: str) -> bool:
        """Have the turn taken back. Returns False if it has ended already."""
        if self._is_released.is_set():
            return False
        self.cause = cause
        self._is_released.set()
        return True

    async def raise_if_ended_early(self) -> None:
        if self.cause is not None and self.has_begun:
            await self._is_over.wait()
            raise TurnEndedError(self.outcome)

    async def release(self, *, has_changed: bool, undo: str | None) -> None:
        """End the turn, and wait until the notebook has kept its work or taken it back."""
        self._has_changed = has_changed
        if undo is not None:
            self.end_early(undo)
        self._is_released.set()
        if self.has_begun:
            await self._is_over.wait()
        elif not self._granted.done():
            self._granted.set_exception(KernelError("The session no longer waits for the notebook."))

    @contextlib.asynccontextmanager
    async def around(self, cell: Cell, kernel: Kernel) -> AsyncIterator[None]:
        """Surround a client's request to the notebook's kernel, so that its writes are recorded for `%undo`."""
        if self._label is None and (code := cell.code.strip()):
            self._label = f"{_LABEL} ({clip(code.splitlines()[0], _LABEL_CHARS)})"
        self._cell = cell
        self._is_quiet.clear()
        try:
            point = self._session.recovery.point
            is_told = self.files is not None and self.files.are_cells_running
            journal = None if is_told or point is None or point.files is None else point.files.journal
            # A scan is too slow for each of langcode's own look-ups, which all name the package `_langcode`.
            if journal is None or ("_langcode" in (cell._expression or "") and not journal.is_watched):
                yield
            else:
                async with LentJournal.around_cells(journal, kernel):
                    yield
        finally:
            self._cell = None
            self._is_quiet.set()

    async def _run(self) -> None:
        if self._is_released.is_set():
            return
        session, steps = self._session, self._notebook.steps
        self._announce("busy")
        try:
            async with steps.step(_LABEL, "") as step:
                # If the notebook does not track files, this lets an undo at least name those that were written.
                async with session.checkpoints.around_cells():
                    kernel = await session.kernels.ready()
                if not self._is_released.is_set():
                    self.has_begun = True
                    self._granted.set_result((kernel, session.version))
                    await self._is_released.wait()
                    await self._finish(step)
        except Exception as error:  # A client must not be able to end the notebook's kernel.
            self.outcome = self.outcome or f"The notebook could not finish this session's turn. {error}"
            if not self._granted.done():
                self._granted.set_exception(error)
        finally:
            self.version = session.version
            self._is_over.set()
            self._announce("idle")
        await steps.prepare_for_next_cell()

    async def _finish(self, step: RunningStep) -> None:
        session, kernel, cell = self._session, self._give_back(), self._cell
        if cell is not None:
            if cell.reply is None:
                self.cause = self.cause or "The session gave up on its cell"
            cell.stop()
            await self._is_quiet.wait()
            if cell.is_stuck and kernel is not None:
                await kernel.close()
        if self.files is not None:
            await self.files.end_turn(kernel)
        if kernel is None or kernel.loss is not None:
            self.cause = self.cause or "The notebook's kernel was lost"
        elif kernel is not session.kernels.current:
            await session.kernels.replace(lambda: asyncio.sleep(0, kernel))
            session.on_going_back()
        if self.cause is not None:
            self.outcome = f"{self.cause}. {await self._take_back(step)}"
        elif self._has_changed or await self._has_written_files():
            step.label = self._label or _LABEL
            self._note_change()

    async def _has_written_files(self) -> bool:
        """An upload changes no variable. Unless it is a step too, undoing the owner's last cell would remove it."""
        point = self._session.recovery.point
        return point is not None and bool((await changed_files(self._session, point)).files)

    def _note_change(self) -> None:
        self._session.transcript = self._session.transcript.after_others()
        self._session._on_change()

    async def _take_back(self, step: RunningStep) -> str:
        """Go back to the turn's start, and return a sentence that says how that went."""
        try:
            report = await step.take_back()
            # Where writes are not watched, a preview has the kernel itself refuse connections.
            await self._session.kernels.call(
                KernelCall(kernel_side.files.audit_hook.refuse_connections, False)
            )
        except LangcodeError as error:
            self._note_change()
            return f"What this session had just done in the notebook could not be undone. {error}"
        how = "has been undone" if report.complete else "has been undone only in part"
        return f"What this session had just done in the notebook {how}. {report}".strip()
