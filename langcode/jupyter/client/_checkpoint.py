"""A user's handle on a saved state."""

import weakref
from typing import Self

from langcode._concurrency import core
from langcode.errors import CheckpointError
from langcode.jupyter.session._saved import SavedState
from langcode.jupyter.session._session import Session


class Checkpoint:
    """A kernel's whole state, frozen. It lasts until it is closed or dropped, or its session closes."""

    def __init__(self, session: Session, state: SavedState) -> None:
        self._session, self._state = session, state
        self._release = weakref.finalize(self, _release, session, state)
        self._release.atexit = False

    def close(self) -> None:
        """Free the checkpoint's memory. This never blocks."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(session: Session, state: SavedState) -> None:
    if not session.is_inherited:
        core.call_soon(lambda: core.spawn(session.release(state)))


async def take_checkpoint(session: Session, *, force: bool) -> Checkpoint:
    return Checkpoint(session, await session.checkpoint(force=force))


def state_of(point: object) -> SavedState:
    if not isinstance(point, Checkpoint):
        raise CheckpointError(f"restore() takes what checkpoint() gave, not {type(point).__name__}.")
    if not point._release.alive or point._state not in point._session.saved:
        raise CheckpointError("This checkpoint is closed, or the session that made it is.")
    return point._state
