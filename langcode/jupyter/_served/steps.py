"""The steps of a notebook: the cells that `%undo` can take back."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator

from langcode.jupyter._session.session import Session


class Steps:
    def __init__(self, session: Session) -> None:
        self._session = session

    @contextlib.asynccontextmanager
    async def step(self, label: str, code: str) -> AsyncIterator[None]:
        """Wrap what `%undo` takes back as one, such as the cell "[3]". The caller must hold the session."""
        yield

    async def prepare_for_next_cell(self) -> None:
        await self._session.prepare_for_next_cell()
