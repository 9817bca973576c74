"""Builds the MCP server, and opens the session that each of its clients gets. Both transports use this."""

import inspect
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mcp.server.mcpserver import Context, MCPServer, exceptions
from mcp.types import CallToolResult, TextContent, ToolAnnotations

from langcode._support.text import identifiers
from langcode.errors import LangcodeError, ToolError, UsageError
from langcode.frontends._mcp.config import ServerKeywords, read_config
from langcode.frontends._mcp.descriptions import SEARCH, instructions, run_code_description
from langcode.frontends._mcp.tools import KernelTools
from langcode.jupyter import AsyncJupyter, KernelPool
from langcode.tools import Catalog, Tool

_READ_ONLY = ("wait", "variables", "list_files", "read_file")
_TOOLS = [
    name
    for name, member in vars(KernelTools).items()
    if inspect.iscoroutinefunction(member) and not name.startswith("_")
]

ToolsFor = Callable[[Context[Any, Any]], AbstractAsyncContextManager[KernelTools]]
"""Finds the `KernelTools` of the client that made a request. The block lasts as long as the request."""


@dataclass(frozen=True)
class KernelSource:
    """Opens a session for each client, and holds the settings that all clients share.

    Attributes:
        pool: Where the sessions come from.
        servers: Other MCP servers whose tools cells can call. For each name, the keywords for `expose_mcp`.
        timeout: The longest that a cell may run.
        wait: How long a call waits for its cell before it answers that the cell is still running.
        allows_force: Whether clients get the tool `force_preview`.
    """

    pool: KernelPool
    servers: dict[str, ServerKeywords]
    timeout: timedelta
    wait: timedelta
    allows_force: bool = False

    @asynccontextmanager
    async def open(self) -> AsyncIterator[AsyncJupyter]:
        async with self.pool.acquire() as jupyter:
            for name, options in self.servers.items():
                try:
                    await jupyter.expose_mcp(name=name, **options)
                except ToolError as error:
                    raise ToolError(f"{name}: {options.without_secrets(str(error))}") from None
            if self.servers:
                # A session adds this itself only past 30 tools, but even a few may not fit in a description.
                await jupyter.expose(Catalog(jupyter.exposed).search_tool)
            yield jupyter


def read_servers(flags: Sequence[str], config: Path | None) -> dict[str, ServerKeywords]:
    """Read the values of `--expose` and the file of `--expose-config`, and return `KernelSource.servers`."""
    servers = {} if config is None else read_config(config)
    for flag in flags:
        name, _, target = flag.partition("=")
        try:
            command = shlex.split(target)
        except ValueError:
            command = []
        if not command or not name.replace("-", "_").isidentifier():
            raise UsageError("--expose takes NAME=COMMAND or NAME=URL, such as shop='python shop.py'.")
        is_url = target.lower().startswith(("http://", "https://"))
        servers[name] = ServerKeywords(server=target if is_url else command)
    names = identifiers(servers)
    if SEARCH in names.values():
        raise UsageError(
            f"An exposed server cannot be named {SEARCH}, which is the function that finds tools."
        )
    return {names[name]: options for name, options in servers.items()}


def build_server(tools_for: ToolsFor, kernels: KernelSource, exposed: Mapping[str, Tool]) -> MCPServer[None]:
    """Make the server. `exposed` has the functions that cells can call, which `run_code`'s description lists."""
    server: MCPServer[None] = MCPServer(
        "langcode",
        version=version("langcode"),
        instructions=instructions(kernels.timeout, exposed),
        log_level="WARNING",
    )
    for name in _TOOLS:
        # Forcing is a separate tool, and not an argument of `preview`. Clients let a user approve a tool permanently,
        # and approving `preview` must not also approve what cannot be undone.
        if name == "force_preview" and not kernels.allows_force:
            continue
        server.add_tool(
            _tool_function(name, tools_for),
            name=name,
            description=inspect.getdoc(getattr(KernelTools, name)) or run_code_description(exposed),
            annotations=ToolAnnotations(read_only_hint=name in _READ_ONLY),
            structured_output=False,
        )
    return server


def _tool_function(name: str, tools_for: ToolsFor) -> Callable[..., Awaitable[CallToolResult]]:
    """Return the function that the SDK calls for a tool. It calls the method `name` of the client's `KernelTools`.

    The SDK builds the tool's schema from the function's signature, so the function is given that of the method.
    """
    _, *own = inspect.signature(getattr(KernelTools, name)).parameters.values()
    parameters = {each.name: each.replace(kind=each.KEYWORD_ONLY) for each in own}
    takes_context = "context" in parameters

    async def call(context: Context[Any, Any], **arguments: Any) -> CallToolResult:
        if takes_context:
            arguments["context"] = context
        try:
            async with tools_for(context) as tools:
                answer = await getattr(tools, name)(**arguments)
        except LangcodeError as error:  # The SDK shows the model an error's text only for its own ToolError.
            raise exceptions.ToolError(_encodable(str(error))) from None
        if not isinstance(answer, CallToolResult):
            answer = CallToolResult(content=[TextContent(text=answer) if isinstance(answer, str) else answer])
        for part in answer.content:
            vars(part).update({key: _encodable(it) for key, it in vars(part).items() if isinstance(it, str)})
        return answer

    parameters["context"] = (
        inspect.signature(call).parameters["context"].replace(kind=inspect.Parameter.KEYWORD_ONLY)
    )
    call.__name__, call.__annotations__ = name, {key: each.annotation for key, each in parameters.items()}
    vars(call)["__signature__"] = inspect.Signature(list(parameters.values()))
    return call


def _encodable(text: str) -> str:
    """Escape lone surrogates, which occur in the name of a file that is not UTF-8.

    The SDK cannot encode them, and would stop answering.
    """
    return text.encode(errors="backslashreplace").decode()
