"""The MCP server, whichever transport carries it."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent, ToolAnnotations

from langcode._support.arguments import describe
from langcode.errors import LangcodeError
from langcode.frontends._code_tool import describe_run_code
from langcode.frontends._mcp.kernels import KernelSource
from langcode.frontends._mcp.tools import KernelTools
from langcode.tools import Tool

_READING = ("wait", "variables", "list_files", "read_file")
_TOOLS = [name for name, member in vars(KernelTools).items() if inspect.iscoroutinefunction(member)]

ToolsFor = Callable[[Context[Any, Any]], AbstractAsyncContextManager[KernelTools]]
"""Gives the tools of the client that made a request, for as long as the request lasts."""


def build_server(tools_for: ToolsFor, kernels: KernelSource, exposed: Mapping[str, Tool]) -> MCPServer[None]:
    """`exposed` is what cells can call, for the model to be told of."""
    server: MCPServer[None] = MCPServer(
        "langcode",
        version=version("langcode"),
        instructions=(
            f"A Python kernel that keeps its state. A cell may run for {describe(kernels.timeout.total_seconds())}. "
            "Try a risky step with preview, or call checkpoint first: restore then undoes what cells did."
        ),
        log_level="WARNING",
    )
    for name in _TOOLS:
        # It is a tool of its own, and no argument, since clients let users approve each tool once for all.
        if name == "force_preview" and not kernels.allows_force:
            continue
        server.add_tool(
            _routed(name, tools_for),
            name=name,
            description=inspect.getdoc(getattr(KernelTools, name)) or describe_run_code(exposed),
            annotations=ToolAnnotations(read_only_hint=name in _READING),
            structured_output=False,
        )
    return server


def _routed(name: str, tools_for: ToolsFor) -> Callable[..., Awaitable[CallToolResult]]:
    """A function with a method's parameters, which calls that method for the right client."""
    _, *own = inspect.signature(getattr(KernelTools, name)).parameters.values()
    parameters = {each.name: each.replace(kind=each.KEYWORD_ONLY) for each in own}
    takes_context = "context" in parameters

    async def call(context: Context[Any, Any], **arguments: Any) -> CallToolResult:
        try:
            async with tools_for(context) as tools:
                answer = await getattr(tools, name)(
                    **arguments, **{"context": context} if takes_context else {}
                )
        except LangcodeError as error:  # The SDK hides the text of any exception but its own.
            raise ToolError(_encodable(str(error))) from None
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
    """A lone surrogate, as in the name of a file that is not UTF-8, would end the SDK's writer."""
    return text.encode(errors="backslashreplace").decode()
