"""`langcode mcp`."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langcode._support.extras import needs_extra
from langcode.frontends._cli.listening import listen
from langcode.frontends._cli.options import CwdOption, KernelFlags, parse_duration, with_kernel_flags

if TYPE_CHECKING:
    from langcode.frontends._mcp.kernels import KernelSource


def register(app: typer.Typer) -> None:
    app.command()(mcp)


def _duration(text: str, **settings: Any) -> Any:
    return typer.Option(parser=parse_duration, metavar="DURATION", help=text, **settings)


@with_kernel_flags
def mcp(
    timeout: Annotated[timedelta, _duration("Limit for each cell.", show_default="10m")] = timedelta(
        minutes=10
    ),
    wait: Annotated[
        timedelta,
        _duration("After this long, a call answers that its cell is still running.", show_default="50s"),
    ] = timedelta(seconds=50),
    recover: Annotated[
        bool, typer.Option(help="After a crash, go back to the state before that cell.")
    ] = True,
    allow_force: Annotated[
        bool,
        typer.Option("--allow-force", help="Offer force_preview, which lets through what cannot be undone."),
    ] = False,
    expose: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=SERVER",
            help="Offer an MCP server's tools in cells: a command or a URL. Repeatable.",
        ),
    ] = None,
    expose_config: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help='The same for each of a JSON file\'s "mcpServers".'),
    ] = None,
    http: Annotated[
        bool,
        typer.Option(
            "--http", help="Serve streamable HTTP, with a kernel for each client.", rich_help_panel="HTTP"
        ),
    ] = False,
    host: Annotated[
        str, typer.Option(help="The address to listen on.", rich_help_panel="HTTP")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes a free one.", rich_help_panel="HTTP")
    ] = 8766,
    max_clients: Annotated[
        int, typer.Option(min=1, help="How many kernels there may be.", rich_help_panel="HTTP")
    ] = 32,
    idle: Annotated[
        timedelta,
        _duration("Close a kernel that is unused for this long.", show_default="30m", rich_help_panel="HTTP"),
    ] = timedelta(minutes=30),
    cwd: CwdOption = None,
    *,
    flags: KernelFlags,
) -> None:
    """Offer a kernel to an MCP client, over standard input and output or over HTTP.

    The client's model runs code with your permissions, unless you pass --sandbox or --url.
    Over HTTP the token is LANGCODE_TOKEN, or a new one.
    """
    import anyio

    from langcode.frontends._mcp.kernels import KernelSource, read_servers
    from langcode.jupyter import KernelPool

    with needs_extra("mcp", "langcode mcp"):
        import mcp as _  # noqa: F401

    servers = read_servers(expose or (), expose_config)
    with KernelPool(size=0, recover=recover, **flags.options(cwd)) as pool:

        def leave(number: int, frame: object) -> None:
            """The SDK reads stdin in a thread that cannot be cancelled, so it would wait for another line."""
            try:
                pool.close()
            finally:
                os._exit(128 + number)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, leave)
        kernels = KernelSource(pool, servers, timeout, wait, allow_force)
        if http:
            anyio.run(_serve_http, kernels, host, port, max_clients, idle)
        else:
            anyio.run(_serve_stdio, kernels)


async def _serve_stdio(kernels: KernelSource) -> None:
    from langcode.frontends._mcp.server import build_server
    from langcode.frontends._mcp.tools import KernelTools

    async with kernels.open() as jupyter:
        tools = KernelTools(jupyter, kernels.timeout, kernels.wait)
        server = build_server(lambda _: contextlib.nullcontext(tools), kernels, jupyter.exposed)
        await server.run_stdio_async()


async def _serve_http(kernels: KernelSource, host: str, port: int, max_clients: int, idle: timedelta) -> None:
    import uvicorn

    from langcode.frontends._mcp.http import HttpApp

    async with kernels.open() as jupyter:  # A wrong flag fails now, and the first client finds a warm start.
        exposed = jupyter.exposed
    token = os.environ.get("LANGCODE_TOKEN") or secrets.token_urlsafe(24)
    listener, address = listen(host, port)
    with listener:
        print(f"{address}mcp", flush=True)
        if token != os.environ.get("LANGCODE_TOKEN"):
            print(f"Authorization: Bearer {token}", flush=True)
        app = HttpApp(kernels, exposed, token, max_clients, idle)
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
        await uvicorn.Server(config).serve([listener])
