"""A user's handle on a saved state."""

import weakref
from collections.abc import Mapping
from typing import Self

from langcode._concurrency import core
from langcode.errors import CheckpointError
from langcode.jupyter.checkpoints.copied import Copy
from langcode.jupyter.session._saved import SavedState
from langcode.jupyter.session._session import Session


class Checkpoint:
    """A state that `restore` can go back to. It lasts until it is closed or dropped, or its session closes.

    Attributes:
        exact: True for a fork of the whole interpreter, and False for a copy of the variables.
        uncopied: The variables that a copy does not hold, each with the reason.
        covers_files: Whether a restore also puts the working folder back.
    """

    exact: bool
    uncopied: Mapping[str, str]
    covers_files: bool

    def __init__(self, session: Session, state: SavedState) -> None:
        self.exact = not isinstance(state.variables, Copy)
        self.uncopied = dict(state.variables.uncopied) if isinstance(state.variables, Copy) else {}
        self.covers_files = state.files is not None
        self._session, self._state = session, state
        self._release = weakref.finalize(self, _release, session, state)
        self._release.atexit = False

    def close(self) -> None:
        """Free what the checkpoint holds. This never blocks."""
        self._release()

    async def aclose(self) -> None:
        """`close`, which returns once what the checkpoint held has been freed."""
        if self._release.detach() and not self._session.is_inherited:
            await core.finish(lambda: self._session.release(self._state))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoint(exact={self.exact}, uncopied={self.uncopied}, covers_files={self.covers_files})"


def _release(session: Session, state: SavedState) -> None:
    if not session.is_inherited:
        core.call_soon(lambda: core.spawn(session.release(state)))


async def take_checkpoint(session: Session, *, exact: bool, force: bool, files: bool | None) -> Checkpoint:
    return Checkpoint(session, await session.checkpoint(exact=exact, force=force, files=files))


def state_of(point: object) -> SavedState:
    if not isinstance(point, Checkpoint):
        raise CheckpointError(f"restore() takes what checkpoint() gave, not {type(point).__name__}.")
    if not point._release.alive or point._state not in point._session.saved:
        raise CheckpointError("This checkpoint is closed, or the session that made it is.")
    return point._state
