"""What a session keeps on the host for its workspace: the functions that it has exposed."""

from __future__ import annotations

import contextvars
from typing import TYPE_CHECKING

from langcode.jupyter.workspace._calls import Exposed, Switchboard
from langcode.jupyter.workspace._parcels import reads_arrow
from langcode.jupyter.workspace._requests import Requests, failing_to

if TYPE_CHECKING:
    from langcode.jupyter._cell import Answerer
    from langcode.jupyter._session import Session
    from langcode.jupyter.backends._interface import Kernel


class WorkspaceState:
    def __init__(self) -> None:
        self._functions: dict[str, Exposed] = {}
        self._defined_in: Kernel | None = None

    async def expose(self, session: Session, function: Exposed) -> None:
        functions = self._functions | {function.tool.name: function}
        await self._define(session, functions)
        self._functions = functions

    async def before_cell(self, session: Session) -> None:
        """Called in the session's turn, when `session.kernel` is ready."""
        if self._functions and self._defined_in is not session.kernel:
            await self._define(session, self._functions)

    async def _define(self, session: Session, functions: dict[str, Exposed]) -> None:
        with failing_to(f"expose {', '.join(functions)}"):
            descriptions = [function.description for function in functions.values()]
            await Requests(session, "proxies").ask("define", functions=descriptions, arrow=reads_arrow())
        self._defined_in = session.kernel

    def answerer(self, session: Session) -> Answerer | None:
        """Who answers the cell's tagged input requests. This runs in the context of the cell's caller."""
        if not self._functions:
            return None
        from langcode.jupyter._queue import called_by  # The queue imports the session, which imports this.

        context = contextvars.copy_context()
        context.run(called_by.set, called_by.get() | {session})
        return Switchboard(self._functions, context)

    def copy(self) -> WorkspaceState:
        """For a fork."""
        state = WorkspaceState()
        state._functions = self._functions
        return state
