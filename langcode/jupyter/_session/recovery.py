"""What a session does when its kernel dies. With `recover=True`, it keeps a checkpoint from before each cell."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from langcode._support.loops import core
from langcode._support.telemetry import log
from langcode.errors import CheckpointError, KernelError, LangcodeError
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.checkpoints import Checkpoints
from langcode.jupyter._session.kernels import Kernels
from langcode.jupyter._session.transcript import Transcript


class RecoveryState(enum.Enum):
    """What the user would lose if the kernel died now."""

    EMPTY = enum.auto()
    """Nothing: the kernel has no variables."""
    UNPROTECTED = enum.auto()
    """All the variables: there is no checkpoint."""
    PROTECTED = enum.auto()
    """Only the running cell: the checkpoint is of the state before it."""
    BEHIND = enum.auto()
    """The latest changes: there is a checkpoint, but the variables have changed since it was taken."""
    DEFERRED = enum.auto()
    """Nothing: the current caller, such as a preview, is about to restore a checkpoint or close the session anyway."""


class Recovery:
    """Keeps the recovery checkpoint, and restores it after a crash. Without `is_enabled`, it only reports the loss.

    Attributes:
        serves_undo: Whether the checkpoints are also kept for `%undo`, and so may be restored in a living kernel.
    """

    def __init__(self, kernels: Kernels, checkpoints: Checkpoints, *, is_enabled: bool) -> None:
        self._kernels, self._checkpoints, self.is_enabled = kernels, checkpoints, is_enabled
        self.state = RecoveryState.EMPTY
        self.serves_undo = self._is_postponed = False
        self.has_deferred_loss = False
        """Whether a kernel died during `deferred()`, and no restore has followed yet."""
        self._point: CheckpointState | None = None
        self._is_due = is_enabled
        """Whether `protect` still has to try a checkpoint of the present variables."""
        self._refusal: str | None = None
        """Why the last checkpoint could not be taken."""

    @property
    def point(self) -> CheckpointState | None:
        """The checkpoint that a crash would go back to."""
        return self._point

    def on_change(self) -> None:
        """Note that the variables may have changed."""
        if self.state is not RecoveryState.DEFERRED:
            self.state = RecoveryState.UNPROTECTED if self._point is None else RecoveryState.BEHIND
            self._is_due = self.is_enabled

    def on_unchanged(self, before: Transcript, after: Transcript) -> None:
        """Note a cell that changed nothing. A checkpoint from just before it serves for the time after it too."""
        if self._point is not None and self._point.transcript is before:
            self._point.transcript = after

    def start_over(self, *, is_empty: bool) -> None:
        """Drop the checkpoint after a restart, restore or load, so that a crash cannot bring the old variables
        back.
        """
        self._set_point(None)
        self._is_due, self.has_deferred_loss = self.is_enabled, False
        if self.state is not RecoveryState.DEFERRED:
            self.state = RecoveryState.EMPTY if is_empty else RecoveryState.UNPROTECTED

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """If the kernel dies during the block, start an empty one and restore nothing. The caller will do that."""
        before, self.state = self.state, RecoveryState.DEFERRED
        try:
            yield
        finally:
            self.state = before

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """Take no checkpoint during the block. The caller will call `protect` when nobody is waiting for it."""
        self._is_postponed = True
        try:
            yield
        finally:
            self._is_postponed = False

    async def protect(self, transcript: Transcript) -> None:
        """Take a checkpoint if one is due. If that fails, keep the previous checkpoint, which is better than none."""
        if not self._is_due or self._is_postponed or self.state is RecoveryState.DEFERRED:
            return
        try:
            point = await self._checkpoints.take(transcript, for_recovery=True, for_undo=self.serves_undo)
        except (CheckpointError, KernelError) as error:
            self._kernels.check_open()
            if self._refusal is None:
                self._kernels.notes.add(f"A crash cannot be undone for now. {error}")
            self._refusal = str(error)
        else:
            self._set_point(point)
            self.state, self._refusal = RecoveryState.PROTECTED, None
        self._is_due = False

    def _set_point(self, point: CheckpointState | None) -> None:
        if self._point is not None:
            core.spawn(self._checkpoints.release(self._point))
        self._point = point

    async def after_loss(self, cause: str, *, in_cell: bool) -> CheckpointState | None:
        """Restore the recovery checkpoint if there is one, and leave a note for the next result.

        Args:
            cause: Why the kernel was lost.
            in_cell: Whether a cell was running. Only then do files go back: a finished cell's writes must stay.

        Returns:
            The checkpoint that was restored, or None if none was.
        """
        notes, point, refusal = self._kernels.notes, self._point, self._refusal
        if self.state is RecoveryState.DEFERRED:
            notes.add(f"{cause}.")
            self.has_deferred_loss = True
            return None
        if point is not None and not self._kernels.is_closed:
            try:
                await self._go_back(
                    point, cause, with_files=in_cell and self.state is RecoveryState.PROTECTED
                )
                return point
            except LangcodeError as error:
                refusal = str(error)
        if self.state is not RecoveryState.EMPTY:
            why = f" They could not be recovered. {refusal}" if refusal else ""
            notes.add(f"{cause}. The kernel's state is lost: all variables and imports are gone.{why}")
            notes.state_lost = True
        self.start_over(is_empty=True)
        return None

    async def _go_back(self, point: CheckpointState, cause: str, *, with_files: bool) -> None:
        notes, is_behind = self._kernels.notes, self.state is RecoveryState.BEHIND
        with self.deferred():
            report = await self._checkpoints.restore(point, files=with_files, is_suspect=True)
        log.info("Session %s recovered its variables.", self._kernels.session_id)
        notes.state_lost, self.has_deferred_loss = notes.state_lost or is_behind, False
        when = "the latest changes to them" if is_behind else "this cell"
        if point.files is None or not with_files:
            notes.add(f"{cause}. Variables are as they were before {when}; files are not rolled back.")
        elif report.complete:
            notes.add(f"{cause}. Variables and files are as they were before {when}.")
        else:
            notes.add(f"{cause}. The session went back to before {when}, but not in full.")
        notes.add_report(report)
        # After an incomplete restore, take a new checkpoint, or the next crash would report the same leftovers.
        self._is_due = is_behind or not report.complete
        # The part of a copy that stays in the kernel has died with the kernel, and an undo needs that part.
        self._is_due |= self.serves_undo and not point.is_exact
