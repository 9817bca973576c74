"""Keeps the functions that a session has exposed, and defines their proxies in each kernel that the session uses."""

from __future__ import annotations

import contextvars
import importlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import Loop, call_user
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._workspace.exposed_calls import CellCalls, Exposed
from langcode.jupyter._workspace.packing import as_data, reads_arrow
from langcode.jupyter._workspace.transfer import KernelAccess, failing_to

if TYPE_CHECKING:
    from langcode.tools import Approver, Tool
    from langcode.tools._mcp import McpConnection

called_by: contextvars.ContextVar[frozenset[KernelAccess]] = contextvars.ContextVar(
    "called_by", default=frozenset()
)
"""The sessions whose event handlers or exposed functions are running in this context.

A call from here to one of those sessions would wait for ever, since the session is waiting for this code.
"""

_SEARCH = "search_tools"


class ExposedServer:
    """An MCP server's tools. `sessions` counts the sessions that expose them, and the last closes the connection."""

    def __init__(self, connection: McpConnection, functions: dict[str, Exposed]) -> None:
        self.connection, self.functions = connection, functions
        self.sessions = 0

    async def release(self) -> None:
        self.sessions -= 1
        if not self.sessions:
            await self.connection.aclose()


class ExposedFunctions:
    """A session's exposed functions. Their proxies are defined again whenever the session gets another kernel."""

    def __init__(self) -> None:
        self._functions: dict[str, Exposed] = {}
        """By the name that cells use, such as "price" or "shop.stock". Forks share this dict, so never change it."""
        self._search: dict[str, Exposed] = {}
        """Holds `search_tools` while there are too many functions to show a model."""
        self._servers: dict[str, ExposedServer] = {}
        self._withdrawn: set[str] = set()
        self._defined_in: Kernel | None = None
        self.calls_made: Counter[str] = Counter()
        """How often cells have called each function. A call that was refused does not count."""
        self.writes_made: Counter[str] = Counter()
        """How often cells have called each function that is not read-only."""
        self.has_refused = False
        self.refuses_writes = False
        """While this is set, a call of a function that is not read-only is refused before `approve` sees it."""

    @property
    def tools(self) -> dict[str, Tool]:
        return {name: function.tool for name, function in self._functions.items()}

    async def expose(self, kernels: KernelAccess, function: Exposed) -> None:
        await self._replace(kernels, function.tool.name, {function.tool.name: function})

    async def expose_server(self, kernels: KernelAccess, server: ExposedServer) -> None:
        await self._replace(kernels, server.connection.name, server.functions)
        self._servers[server.connection.name] = server
        server.sessions += 1

    async def withdraw(self, kernels: KernelAccess, name: str) -> None:
        """Stop exposing a function, a whole MCP server, or one tool of a server, such as "shop.stock"."""
        variable = name.partition(".")[0]
        group = {key: each for key, each in self._functions.items() if key.partition(".")[0] == variable}
        rest = {key: each for key, each in group.items() if name not in (key, variable)}
        if rest != group:
            await self._replace(kernels, variable, rest, keep_server=bool(rest))

    async def _replace(
        self, kernels: KernelAccess, variable: str, new: dict[str, Exposed], *, keep_server: bool = False
    ) -> None:
        """Replace the functions behind one variable of the kernel. If `new` is empty, the variable is removed."""
        await self.before_cell(kernels)
        kept = {name: each for name, each in self._functions.items() if name.partition(".")[0] != variable}
        search = self._search_for(kept | new)
        gone = (set() if new else {variable}) | (self._search.keys() - search.keys() - new.keys())
        await self._define(kernels, new | search, gone)
        self._functions, self._search = kept | new, search
        self._withdrawn = (self._withdrawn - {variable} - search.keys()) | gone
        if not keep_server and variable in self._servers:
            await self._servers.pop(variable).release()

    def _search_for(self, functions: dict[str, Exposed]) -> dict[str, Exposed]:
        from langcode.tools import Catalog

        catalog = Catalog({name: function.tool for name, function in functions.items()})
        is_wanted = catalog.is_large and _SEARCH not in functions
        return {_SEARCH: Exposed(catalog.search_tool, None, None)} if is_wanted else {}

    async def before_cell(self, kernels: KernelAccess) -> None:
        """Define the proxies if the session has a new kernel. The caller must have the session's turn."""
        if (self._functions or self._withdrawn) and self._defined_in is not await kernels.ready():
            await self._define(kernels, self._functions | self._search, self._withdrawn)

    async def _define(
        self, kernels: KernelAccess, functions: dict[str, Exposed], withdrawn: set[str]
    ) -> None:
        with failing_to(f"expose {next(iter(functions), 'functions')}"):
            await kernels.call(
                KernelCall(
                    kernel_side.transfer.proxies.define,
                    functions={name: function.description for name, function in functions.items()},
                    withdrawn=sorted(withdrawn),
                    arrow=reads_arrow(),
                )
            )
        self._defined_in = await kernels.ready()

    def answerer(self, kernels: KernelAccess) -> CellCalls | None:
        """Return the object that answers one cell's calls, or None if nothing is exposed.

        Call this in the context of the cell's caller, so that the functions see that caller's context variables.
        """
        if not self._functions:
            return None
        context = contextvars.copy_context()
        context.run(called_by.set, called_by.get() | {kernels})
        functions = self._functions | self._search if self._search else self._functions
        return CellCalls(functions, context, self._count, self._refuses)

    def _refuses(self, function: Exposed) -> bool:
        is_refused = self.refuses_writes and not function.tool.read_only
        self.has_refused |= is_refused
        return is_refused

    def _count(self, name: str, function: Exposed) -> None:
        if name not in self._search:
            self.calls_made[name] += 1
        if not function.tool.read_only:
            self.writes_made[name] += 1

    def copy(self) -> ExposedFunctions:
        """Return the same functions for a fork of the session. The fork starts with the same counts of calls."""
        state = ExposedFunctions()
        state._functions, state._search, state._withdrawn = self._functions, self._search, self._withdrawn
        state.calls_made, state.writes_made = self.calls_made.copy(), self.writes_made.copy()
        state._servers = dict(self._servers)
        for server in self._servers.values():
            server.sessions += 1
        return state

    async def close(self) -> None:
        """Release the MCP servers. Each connection is closed unless another session still exposes its tools."""
        while self._servers:
            await self._servers.popitem()[1].release()


async def expose_mcp(
    in_turn: Callable[[Callable[[Any], Awaitable[None]]], Awaitable[None]],
    server: object,
    name: str | None,
    loop: Loop | None,
    approve: Approver | None,
    environ: Mapping[str, str] | None,
    headers: Mapping[str, str] | None,
) -> dict[str, Tool]:
    """Connect to an MCP server, and then expose its tools. Only the second step waits for the session's turn."""
    module = await call_user(importlib.import_module, "langcode.tools._mcp")  # The SDK is slow to import.
    connection: McpConnection = module.McpConnection(server, loop, environ, headers)
    exposed = ExposedServer(connection, {})
    try:
        tools = await connection.list_tools(name, approve)
        for key, tool in tools.items():
            exposed.functions[key] = Exposed(tool, None, loop)
            exposed.functions[key].pack = as_data  # A pickle would make the kernel import the SDK.
        await in_turn(lambda kernels: kernels.functions.expose_server(kernels, exposed))
    finally:
        if not exposed.sessions:
            await connection.aclose()
    return tools
