"""What a session keeps on the host for its workspace: the functions that it has exposed."""

from __future__ import annotations

import contextvars
from collections import Counter

from langcode.jupyter.backends._interface import Kernel
from langcode.jupyter.workspace._calls import CellCalls, Exposed
from langcode.jupyter.workspace._packing import reads_arrow
from langcode.jupyter.workspace._requests import Requests, Session, failing_to

called_by: contextvars.ContextVar[frozenset[Session]] = contextvars.ContextVar(
    "called_by", default=frozenset()
)
"""The sessions whose event handlers or exposed functions are running in this context."""


class ExposedFunctions:
    """A session's exposed functions. They are defined again in each kernel that the session moves to."""

    def __init__(self) -> None:
        self._functions: dict[str, Exposed] = {}
        self._defined_in: Kernel | None = None
        self.calls_made: Counter[str] = Counter()
        """How often cells have called each function."""

    async def expose(self, session: Session, function: Exposed) -> None:
        functions = self._functions | {function.tool.name: function}
        await self._define(session, functions)
        self._functions = functions

    async def before_cell(self, session: Session) -> None:
        """Called in the session's turn."""
        if self._functions and self._defined_in is not await session.ready():
            await self._define(session, self._functions)

    async def _define(self, session: Session, functions: dict[str, Exposed]) -> None:
        with failing_to(f"expose {', '.join(functions)}"):
            descriptions = [function.description for function in functions.values()]
            await Requests(session, "workspace.proxies").ask(
                "define", functions=descriptions, arrow=reads_arrow()
            )
        self._defined_in = await session.ready()

    def answerer(self, session: Session) -> CellCalls | None:
        """Who answers the cell's tagged input requests. This runs in the context of the cell's caller."""
        if not self._functions:
            return None
        context = contextvars.copy_context()
        context.run(called_by.set, called_by.get() | {session})
        return CellCalls(self._functions, context, self.calls_made)

    def copy(self) -> ExposedFunctions:
        """For a fork."""
        state = ExposedFunctions()
        state._functions = self._functions
        return state
