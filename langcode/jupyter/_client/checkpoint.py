"""`Checkpoint`: the object that a user holds for a `CheckpointState`."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Self

from langcode._support.loops import core
from langcode.errors import CheckpointError, SessionClosedError
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.queue import Queue
from langcode.jupyter._session.session import Session


class Checkpoint:
    """A state that `restore` can go back to. It lasts until it is closed or dropped, or its session closes.

    Attributes:
        exact: True for a fork of the whole interpreter, and False for a copy of the variables.
        uncopied: The variables that a copy does not hold, each with the reason.
        covers_files: Whether a restore also puts files back.
    """

    exact: bool
    uncopied: Mapping[str, str]
    covers_files: bool

    def __init__(self, session: Session, state: CheckpointState, queue: Queue | None = None) -> None:
        """Only a provisional checkpoint gets a `queue`.

        Closing one may have to tell the journal in a remote kernel, and that call must wait its turn.
        """
        self.exact, self.uncopied = state.is_exact, state.uncopied
        self.covers_files = state.files is not None
        self._session, self._state, self._queue = session, state, queue
        self._release = weakref.finalize(self, _release, session, state)
        self._release.atexit = False

    @property
    def refused(self) -> bool:
        """After a trial has been undone: whether its cells were refused something that `force=True` allows."""
        return self._state.was_refused

    def close(self) -> None:
        """Free what the checkpoint holds. This never blocks."""
        self._release()

    async def aclose(self) -> None:
        """Close the checkpoint, and wait until what it held has been freed."""
        if self._release.detach() and not self._session.kernels.is_inherited:
            await core.finish(self._free)

    async def _release_files(self) -> None:
        """Wait for the part of closing that must not be put off: a provisional checkpoint could still undo files."""
        if not self._session.kernels.is_inherited:
            await core.finish(lambda: self._session.checkpoints.release_files(self._state))

    async def _free(self) -> None:
        await self._session.checkpoints.release(self._state)
        if self._queue is not None and self._session.files.needs_kernel:
            with contextlib.suppress(SessionClosedError):
                await self._queue.in_turn(lambda session: session.files.drop_waiting_marks())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoint(exact={self.exact}, uncopied={self.uncopied}, covers_files={self.covers_files})"


def _release(session: Session, state: CheckpointState) -> None:
    if not session.kernels.is_inherited:
        core.call_soon(lambda: core.spawn(session.checkpoints.release(state)))


async def take_checkpoint(session: Session, *, files: bool | None) -> Checkpoint:
    """Take a checkpoint for a preview or a `map`: a fork if that is safe, and otherwise a copy."""
    return Checkpoint(session, await session.checkpoints.take(session.transcript, files=files))


def state_of(point: object) -> CheckpointState:
    if not isinstance(point, Checkpoint):
        raise CheckpointError(f"restore() takes what checkpoint() gave, not {type(point).__name__}.")
    if not point._release.alive or point._state not in point._session.checkpoints.open:
        raise CheckpointError("This checkpoint is closed, or the session that made it is.")
    return point._state
