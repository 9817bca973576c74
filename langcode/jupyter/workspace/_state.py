"""What a session keeps on the host for its workspace."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langcode.jupyter._cell import Answerer
    from langcode.jupyter._session import Session


class WorkspaceState:
    async def before_cell(self, session: Session) -> None:
        """Called in the session's turn, when `session.kernel` is ready."""

    def answerer(self, session: Session) -> Answerer | None:
        """Who answers the cell's tagged input requests."""
        return None

    def copy(self) -> WorkspaceState:
        """For a fork."""
        return WorkspaceState()
