"""An MCP server's tools as `Tool`s, through the official SDK."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import os
import tempfile
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import IO, Any

import anyio
from aiologic import Lock

from langcode._support.clear_errors import needs_extra
from langcode._support.loops import Job, Loop, callers, wait
from langcode._support.telemetry import log
from langcode._support.text import clip, identifiers, printable
from langcode.errors import ToolError, UsageError, UsageTypeError
from langcode.tools._schemas import SchemaFunction
from langcode.tools._tool import Approver, Tool

with needs_extra("mcp", "expose_mcp"):
    import httpx2
    import mcp
    from mcp import types
    from mcp.client.streamable_http import streamable_http_client
    from mcp.server import Server
    from mcp.server.mcpserver import MCPServer

MAX_TOOLS = 10_000
START_SECONDS = 60.0
_QUOTED_BYTES = 2_000


class McpToolError(RuntimeError):
    """An MCP server answered a call with an error."""


@dataclass(frozen=True)
class Media:
    """An image, a sound or a file in a tool's result. In a cell, an image displays itself."""

    mime_type: str
    data: bytes = field(repr=False)


class McpConnection:
    """A connection to one server. If it breaks, the next call makes a new one. No call is ever repeated.

    `loop` is the caller's event loop, which a client that is connected already belongs to.
    """

    def __init__(
        self,
        server: Any,
        loop: Loop | None,
        environ: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        is_command = isinstance(server, list | tuple)
        if environ is not None and not is_command:
            raise UsageError("environ is for an MCP server that is given as a command.")
        if headers is not None and not isinstance(server, str):
            raise UsageError("headers are for an MCP server that is given as a URL.")
        if isinstance(server, str) and not server.lower().startswith(("http://", "https://")):
            raise UsageError('An MCP server is a URL, or a command as a list, such as ["python", "shop.py"].')
        if is_command and server:
            command, *arguments = map(os.fspath, server)
            server = mcp.StdioServerParameters(command=command, args=arguments, env=dict(environ or {}))
        self._is_borrowed = isinstance(server, mcp.Client | mcp.ClientSession)
        if self._is_borrowed and loop is None:
            raise UsageError(
                "A connected MCP client belongs to an event loop, which Jupyter would block. "
                "Await AsyncJupyter.expose_mcp in that loop, or pass the server's command or URL."
            )
        if not self._is_borrowed and not isinstance(
            server, str | mcp.StdioServerParameters | MCPServer | Server
        ):
            raise UsageTypeError(
                f"An MCP server is a command, a URL or a connected client, not {server!r:.80}."
            )
        self._server, self._headers = server, dict(headers or {})
        self._loop = loop if loop is not None and self._is_borrowed else callers
        self._client: Any = server if self._is_borrowed else None
        self._job: Job[None] | None = None
        self._connecting = Lock()
        self._is_closed = False
        self.name = "mcp"
        """What cells call the server."""

    async def list_tools(self, name: str | None, approve: Approver | None) -> dict[str, Tool]:
        """Connect, and return the server's tools by what a cell calls them. Raises `ToolError` on failure."""
        if name is not None and (not isinstance(name, str) or identifiers([name])[name] != name):
            raise UsageError(f"An MCP server's name must be a Python identifier, not {name!r}.")
        try:
            with anyio.fail_after(START_SECONDS):
                listed, own_name = await self._loop.arun(self._list)
        except TimeoutError:
            raise ToolError(f"The MCP server did not list its tools within {START_SECONDS:g} s.") from None
        except Exception as error:
            raise ToolError(f"Cannot use the MCP server: {_cause(error)}") from error
        self.name = name or identifiers([own_name])[own_name]
        names = identifiers(listed)
        return {
            f"{self.name}.{names[key]}": self._tool(each, names[key], approve) for key, each in listed.items()
        }

    async def aclose(self) -> None:
        """End the connection, and the server if this started it. A borrowed client stays open."""
        self._is_closed = True
        await self._disconnect()

    async def _list(self) -> tuple[dict[str, types.Tool], str]:
        client = await self._connected()
        listed: dict[str, types.Tool] = {}
        cursor = None
        for _ in range(MAX_TOOLS):
            if isinstance(client, mcp.Client):
                page = await client.list_tools(cursor=cursor)
            else:
                page = await client.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
            listed |= {tool.name: tool for tool in page.tools}
            if len(listed) > MAX_TOOLS:
                raise ValueError(f"it has more than {MAX_TOOLS:,} tools")
            if not page.next_cursor:
                return listed, getattr(client.server_info, "name", "") or self.name
            if page.next_cursor == cursor:
                break
            cursor = page.next_cursor
        raise ValueError("its list of tools does not end")

    def _tool(self, listed: types.Tool, name: str, approve: Approver | None) -> Tool:
        returns = listed.output_schema
        # Structured content must be an object, so the SDKs put any other value under "result".
        is_wrapped = returns is not None and list(returns.get("properties", ())) == ["result"]
        if returns is not None and is_wrapped:
            returns = returns["properties"]["result"] | {
                key: returns[key] for key in returns.keys() & {"$defs"}
            }

        async def run(arguments: dict[str, Any]) -> Any:
            return _value(await self._loop.arun(self._call, listed.name, arguments), is_wrapped)

        try:
            function = SchemaFunction(run, name, listed.description or "", listed.input_schema, returns)
        except (TypeError, ValueError, AttributeError) as error:
            raise ToolError(f"The MCP tool {listed.name!r} has a malformed schema: {error}.") from error
        read_only = listed.annotations is not None and listed.annotations.read_only_hint is True
        return Tool(function, approve=approve, read_only=read_only)

    async def _call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call a tool. Its errors go to a cell, so they leave out the server's URL and log, which may hold
        credentials.
        """
        try:
            client = await self._connected()
        except Exception as error:
            raise ConnectionError(f"The MCP server {self.name} cannot be reached. Nothing ran.") from error
        try:
            result: types.CallToolResult = await client.call_tool(tool, arguments)
            return result
        except mcp.MCPError as error:
            # An HTTP server that was restarted no longer knows the session, and calls the request invalid.
            if error.code not in (types.CONNECTION_CLOSED, types.INVALID_REQUEST):
                raise McpToolError(error.message) from None
        except (anyio.ClosedResourceError, anyio.BrokenResourceError, httpx2.HTTPError):
            pass
        log.warning("The connection to the MCP server %s was lost.", self.name)
        if client is self._client:
            await self._disconnect()
        remedy = "" if self._is_borrowed else " The next call connects anew."
        raise ConnectionError(
            f"The connection to the MCP server {self.name} was lost. The call may or may not have run.{remedy}"
        )

    async def _connected(self) -> Any:
        async with self._connecting:
            if self._is_closed:
                raise ConnectionError("the connection is closed")
            if self._client is None:
                await self._disconnect()
                opened: Future[Any] = Future()
                self._job = Job(callers, functools.partial(self._keep_open, opened))
                self._client = await wait(opened)
            return self._client

    async def _disconnect(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            self._client = None
            job.cancel()
            with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
                await wait(job.future)

    async def _keep_open(self, opened: Future[Any]) -> None:
        """Connect, give the client to `opened`, and wait until cancelled. The SDK's client must open and close in
        one task.
        """
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            try:
                async with self._open(errors) as client:
                    opened.set_result(client)
                    await anyio.sleep_forever()
            except Exception as error:
                if not opened.done():
                    errors.seek(max(0, errors.seek(0, os.SEEK_END) - _QUOTED_BYTES))
                    said = printable(errors.read()).strip()
                    opened.set_exception(ConnectionError(_cause(error) + (said and f"\nIt wrote:\n{said}")))
            finally:
                if not opened.done():
                    opened.set_exception(ConnectionError("the connection is closed"))

    @contextlib.asynccontextmanager
    async def _open(self, errors: IO[str]) -> AsyncIterator[mcp.Client]:
        async with contextlib.AsyncExitStack() as stack:
            transport: Any = self._server
            if isinstance(transport, mcp.StdioServerParameters):
                transport = mcp.stdio_client(transport, errors)  # type: ignore[arg-type]
            elif isinstance(transport, str):
                # Reads have no time limit here, since the cell's timeout ends a slow call.
                http = httpx2.AsyncClient(headers=self._headers, timeout=httpx2.Timeout(30, read=None))
                transport = streamable_http_client(
                    transport, http_client=await stack.enter_async_context(http)
                )
            yield await stack.enter_async_context(mcp.Client(transport))


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return clip(str(error) or type(error).__name__, 2 * _QUOTED_BYTES)


def _value(result: types.CallToolResult, is_wrapped: bool) -> Any:
    if result.is_error:
        said = "\n".join(block.text for block in result.content if isinstance(block, types.TextContent))
        raise McpToolError(said or "The tool failed, and did not say why.")
    if (structured := result.structured_content) is None:
        parts = list(map(_part, result.content))
    else:  # The text blocks only repeat the structured content.
        others = (_part(block) for block in result.content if not isinstance(block, types.TextContent))
        parts = [structured.get("result") if is_wrapped else structured, *others]
    return parts[0] if len(parts) == 1 else parts or None


def _part(block: Any) -> Any:
    block = getattr(block, "resource", block)
    if (text := getattr(block, "text", None)) is not None:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text) if text.lstrip().startswith(("{", "[")) else text
        return text
    if (encoded := getattr(block, "data", None) or getattr(block, "blob", None)) is not None:
        return Media(block.mime_type or "application/octet-stream", base64.b64decode(encoded))
    return block.model_dump(mode="json", exclude_none=True)
