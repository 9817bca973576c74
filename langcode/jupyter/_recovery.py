"""`recover=True`: a checkpoint kept from after the last cell, to go back to when the kernel is lost."""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from langcode._loop import core
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._cell import GRACE_SECONDS
from langcode.jupyter._query import ask_kernel
from langcode.jupyter.backends._interface import Kernel

if TYPE_CHECKING:
    from langcode.jupyter._session import SavedState, Session

_SAVE_SECONDS = 5
"""The next cell waits for this, and a kernel that a background task is blocking never answers."""

_RUNS_CODE = "assert __import__('IPython').get_ipython().run_cell('None').success, 'it cannot run code'"


class Recovery:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.point: SavedState | None = None
        self.is_stale = True
        self.refusal: str | None = None
        """Why there is no point."""

    async def save(self) -> str | None:
        """Gives a note for the user when recovery stops being possible."""
        if not (self._session.settings.recover and self.is_stale):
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

    async def thaw(self) -> Kernel:
        """The saved state may itself be what broke the last kernel, and would then break every later one."""
        assert self.point is not None
        kernel = await self.point.frozen.thaw()
        try:
            await ask_kernel(kernel, _RUNS_CODE, {}, seconds=GRACE_SECONDS)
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
