"""`recover=True`: a checkpoint kept from after the last cell, to go back to when the kernel is lost."""

from __future__ import annotations

from typing import Protocol

import anyio

from langcode._concurrency import core
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter.backends._interface import Kernel
from langcode.jupyter.session._cell import GRACE_SECONDS
from langcode.jupyter.session._query import evaluate_in
from langcode.jupyter.session._saved import SavedState

_SAVE_SECONDS = 5
"""The next cell waits for this, and a kernel that a background task is blocking never answers."""

_RUNS_CODE = "__import__('IPython').get_ipython().run_cell('None').raise_error()"


class Session(Protocol):
    """What recovery needs of its session."""

    async def checkpoint(self) -> SavedState: ...

    async def release(self, state: SavedState) -> None: ...


class Recovery:
    def __init__(self, session: Session, *, is_on: bool) -> None:
        self._session, self._is_on = session, is_on
        self.point: SavedState | None = None
        self.is_stale = True
        self.refusal: str | None = None
        """Why there is no point."""

    async def save(self) -> str | None:
        """Gives a note for the user when recovery stops being possible."""
        if not (self._is_on and self.is_stale):
            return None
        point, refusal = None, "The kernel is busy with something in the background."
        try:
            with anyio.move_on_after(_SAVE_SECONDS):
                point = await self._session.checkpoint()
        except CheckpointError as error:
            refusal = str(error).removesuffix(", or pass force=True.").rstrip(".") + "."
        is_news = point is None and self.refusal is None
        self.drop()
        self.point, self.refusal, self.is_stale = point, None if point else refusal, False
        return f"A crash cannot be undone for now. {refusal}" if is_news else None

    async def start_kernel(self) -> Kernel:
        """The saved state may itself be what broke the last kernel, and would then break every later one."""
        assert self.point is not None
        kernel = await self.point.variables.start_kernel()
        try:
            await evaluate_in(kernel, _RUNS_CODE, seconds=GRACE_SECONDS)
        except BaseException as error:
            await kernel.close()
            if isinstance(error, KernelError):
                raise CheckpointError("The saved state does not run code either.") from error
            raise
        return kernel

    def drop(self) -> None:
        if self.point is not None:
            core.spawn(self._session.release(self.point))
        self.point = None
