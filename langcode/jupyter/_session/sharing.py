"""How a session behaves when it is attached to a kernel that others use too, such as a notebook's.

Between two of the session's turns (see `queue.py`), anyone may have changed the kernel. So a recovery checkpoint
lasts for one turn only.

A stock kernel runs everyone's requests as they come. There, the kernel's side refuses a restore that would undo
someone else's cell (`ClientLog` in `_kernel/copying/activity.py`).

A langcode kernel is *reserved* for each turn: the owner's cells wait, and the turn is one step for their `%undo`. The
kernel says whether others have acted since the last turn, and earlier checkpoints can then no longer be restored.
`_served/agent_turns.py` is the kernel's side of that.
"""

from __future__ import annotations

import asyncio
import contextlib
from abc import abstractmethod
from collections.abc import AsyncIterator
from typing import Protocol

import anyio

from langcode._support.loops import core
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import Backend, Kernel
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.session import Session
from langcode.jupyter._session.transcript import TranscriptEntry


class Reservation(Protocol):
    """A langcode kernel, for one turn.

    Attributes:
        kernel: The process that has the notebook's variables now.
        others_acted: Whether anyone else may have changed them since this session's last turn.
        ended_by: Why the turn was ended early, such as by the owner's stop button. Certain only after `release`.
    """

    kernel: Kernel
    others_acted: bool
    ended_by: str | None

    async def release(self, *, has_changed: bool, undo: str | None) -> None:
        """Give the notebook the session's present kernel. `undo` is a reason to take the turn back instead."""


class SharedBackend(Backend):
    """A backend that may attach its first session to someone else's kernel."""

    sharing: Sharing | None = None

    @property
    @abstractmethod
    def is_attached(self) -> bool: ...

    @abstractmethod
    async def reserve(self) -> Reservation | None:
        """Wait until the attached kernel is this session's alone. Returns None if it cannot be reserved."""


class Sharing:
    """Surrounds the turns of an attached session.

    Attributes:
        reservation: That of the turn that is under way, if the kernel is a langcode kernel.
    """

    def __init__(self, session: Session, backend: SharedBackend) -> None:
        self.session, self._backend = session, backend
        self.reservation: Reservation | None = None
        self._users = 0
        self._changing = asyncio.Lock()
        self._is_in_turn = False
        self._at_start = session.transcript, 0
        self._trial: CheckpointState | None = None
        """The checkpoint of a trial that an earlier turn began. Its refusals must not hit the owner's cells."""

    @classmethod
    def of(cls, session: Session) -> Sharing | None:
        """Return the object for a new session, or None if it is not attached. A fork never is."""
        backend = session.backend
        if not isinstance(backend, SharedBackend) or not backend.is_attached or backend.sharing is not None:
            return None
        backend.sharing, session.files.is_for_notebook = cls(session, backend), True
        return backend.sharing

    @property
    def is_attached(self) -> bool:
        """False once the kernel has been deleted, and the session has gone on in one of its own."""
        return self._backend.is_attached

    def check_restorable(self, state: CheckpointState) -> None:
        if state.backend is self._backend and state.transcript.others != self.session.transcript.others:
            raise CheckpointError(
                "Cannot restore the checkpoint: someone else has run a cell in this kernel since the checkpoint, "
                "and it would be undone too."
            )

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Surround one of the session's turns. Raises `KernelError` at the end if the turn was taken back."""
        recovery = self.session.recovery
        async with self.reserved():
            # A crash must not cost a notebook its variables, so on a langcode kernel the session always recovers.
            recovery.is_enabled = self.session.settings.recover or self.reservation is not None
            self._drop_recovery_point()
            self._is_in_turn = True
            try:
                yield
            finally:
                self._is_in_turn = False
                self._drop_recovery_point()

    def _drop_recovery_point(self) -> None:
        self.session.recovery.start_over(is_empty=False)

    @contextlib.asynccontextmanager
    async def reserved(self) -> AsyncIterator[None]:
        """Have a langcode kernel for a block. A fork with files of its own needs that too, to put them in place."""
        self._users += 1
        reservation = failure = None
        try:
            async with self._changing:
                if self.reservation is None:
                    await self._reserve()
            reservation = self.reservation
            yield
        except KernelError as error:
            failure = error
        finally:
            self._users -= 1
            with anyio.CancelScope(shield=True):
                if not self._users:
                    async with self._changing:
                        await self._finish()
        if reservation is not None and reservation.ended_by is not None:
            raise KernelError(reservation.ended_by) from failure
        if failure is not None:
            raise failure

    async def _reserve(self) -> None:
        session, kernels = self.session, self.session.kernels
        if (reservation := await self._backend.reserve()) is None:
            return
        self.reservation = reservation
        earlier, kernels.current = kernels.current, reservation.kernel
        loss = earlier.loss if earlier else None
        if earlier is not None and earlier is not reservation.kernel:
            core.spawn(earlier.close())
        if loss is not None:  # The notebook's whole kernel has been restarted, or replaced.
            kernels.notes.add(f"{loss.cause} before this cell. The variables that it had are gone.")
            kernels.notes.state_lost = True
            session.record(TranscriptEntry("restart", text="The kernel's state was lost here."))
        if reservation.others_acted:
            session.version += 1
            session.transcript = session.transcript.after_others()
        self._at_start = session.transcript, kernels.losses
        if (trial := self._trial) is not None and trial in session.checkpoints.open:
            await session.guard.start(trial)

    async def _finish(self) -> None:
        if self.reservation is not None:
            self._trial = self.session.guard.state
            await self.session.guard.stop()
            if self.session.kernels.current is not None:
                with contextlib.suppress(KernelError):  # If its kernel has died, the session recovers first.
                    await self.session.kernels.ready()
            await self._release(undo="The notebook's kernel was lost" if self._has_lost_variables() else None)

    def _has_lost_variables(self) -> bool:
        """Whether a kernel died in this turn, and the variables from before the turn have not been restored."""
        transcript, losses = self._at_start
        if losses == self.session.kernels.losses:
            return False
        before = transcript.live_entries(())
        return self.session.transcript.live_entries(before)[: len(before)] != before

    async def leave(self) -> None:
        """End the turn of a session that is closing. If its work is half done, the notebook takes it back."""
        if self._is_in_turn and (reservation := self.reservation) is not None:
            states = self.session.checkpoints.open
            is_unfinished = self.session.kernels.is_busy or any(each.is_provisional for each in states)
            await self._release(undo="The session was closed" if is_unfinished else None)
            reservation.ended_by = None

    async def _release(self, *, undo: str | None) -> None:
        session, reservation, self.reservation = self.session, self.reservation, None
        if reservation is not None:
            has_changed = (session.transcript, session.kernels.losses) != self._at_start
            await reservation.release(has_changed=has_changed, undo=undo)
            if reservation.ended_by is not None:
                session.transcript = self._at_start[0]
                session.kernels.notes.forget_losses()
