"""The three commands that run a server: `langcode mcp`, `langcode serve` and `langcode server`."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from langcode._support.clear_errors import needs_extra
from langcode.errors import UsageError
from langcode.frontends._cli.flags import (
    CwdOption,
    KernelFlags,
    ModelOption,
    NotebookOption,
    duration_option,
    parse_size,
    timeout_option,
    with_kernel_flags,
)

if TYPE_CHECKING:
    from langcode.frontends._mcp.server import KernelSource

_HOST_HELP = "The address to listen on. Use 0.0.0.0 to accept connections from other machines."
_PORT_HELP = "The port to listen on. Use 0 for any free port."
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
"""For each address that means "listen everywhere", an address that a client can connect to."""


@with_kernel_flags
def mcp(
    timeout: Annotated[timedelta, timeout_option("10m")] = timedelta(minutes=10),
    wait: Annotated[
        timedelta,
        duration_option(
            "If a cell takes longer than this, tell the model that it is still running, and let it go on. "
            "Keep this below the client's own timeout.",
            show_default="50s",
        ),
    ] = timedelta(seconds=50),
    recover: Annotated[
        bool,
        typer.Option(help="If a cell crashes the kernel, bring back the variables from before that cell."),
    ] = True,
    allow_force: Annotated[
        bool,
        typer.Option(
            "--allow-force",
            help="Add the tool force_preview: a preview that may do things that cannot be undone, such as "
            "connect to the network.",
        ),
    ] = False,
    expose: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=SERVER",
            help="Let cells call another MCP server's tools as NAME.tool(). SERVER is a command or a URL, "
            "as in shop='python shop.py'. Repeatable.",
        ),
    ] = None,
    expose_config: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help='Like --expose, for each server under "mcpServers" in this JSON file. '
            "${VAR} and ${VAR:-default} in it are filled in from the environment.",
        ),
    ] = None,
    http: Annotated[
        bool,
        typer.Option(
            "--http",
            help="Serve over HTTP instead of standard input and output. Each client gets its own kernel.",
            rich_help_panel="HTTP",
        ),
    ] = False,
    host: Annotated[str, typer.Option(help=_HOST_HELP, rich_help_panel="HTTP")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help=_PORT_HELP, rich_help_panel="HTTP")] = 8766,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN",
            help="Accept requests with this Origin header too, such as https://example.com. Repeatable.",
            rich_help_panel="HTTP",
        ),
    ] = None,
    max_clients: Annotated[
        int, typer.Option(min=1, help="How many clients may have a kernel at once.", rich_help_panel="HTTP")
    ] = 32,
    idle: Annotated[
        timedelta,
        duration_option(
            "Close a client's kernel when it has been unused for this long.",
            show_default="30m",
            rich_help_panel="HTTP",
        ),
    ] = timedelta(minutes=30),
    cwd: CwdOption = None,
    notebook: NotebookOption = None,
    *,
    flags: KernelFlags,
) -> None:
    """Run an MCP server, whose tools let a model run Python in a kernel.

    Add this command to the configuration of your Model Context Protocol client.

    The model's code runs with your permissions, unless you pass --sandbox or --url.

    With --http, clients need a token. Set it in LANGCODE_TOKEN, or a new one is made and printed.
    """
    import anyio

    from langcode.jupyter import KernelPool

    with needs_extra("mcp", "langcode mcp"):
        from langcode.frontends._mcp.server import KernelSource, read_servers

    servers = read_servers(expose or (), expose_config)
    with KernelPool(size=0, recover=recover, **flags.options(cwd, notebook)) as pool:

        def leave(number: int, frame: object) -> None:
            """Close the kernels and exit at once.

            A normal exit would hang until the next line of input: the MCP SDK reads stdin in a thread that cannot
            be cancelled.
            """
            try:
                pool.close()
            finally:
                os._exit(128 + number)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, leave)
        kernels = KernelSource(pool, servers, timeout, wait, allow_force)
        if http:
            anyio.run(_serve_http, kernels, host, port, max_clients, idle, allow_origin or [])
        else:
            anyio.run(_serve_stdio, kernels)


async def _serve_stdio(kernels: KernelSource) -> None:
    from langcode.frontends._mcp.server import build_server
    from langcode.frontends._mcp.tools import KernelTools

    async with kernels.open() as jupyter:
        tools = KernelTools(jupyter, kernels.timeout, kernels.wait)
        server = build_server(lambda _: contextlib.nullcontext(tools), kernels, jupyter.exposed)
        await server.run_stdio_async()


async def _serve_http(
    kernels: KernelSource, host: str, port: int, max_clients: int, idle: timedelta, origins: list[str]
) -> None:
    import uvicorn

    from langcode.frontends._mcp.http import HttpApp

    # Starting a kernel now reports a wrong flag at once, and makes the first client's kernel start sooner.
    async with kernels.open() as jupyter:
        exposed = jupyter.exposed
    token = os.environ.get("LANGCODE_TOKEN") or secrets.token_urlsafe(24)
    listener, address = listen(host, port)
    with listener:
        print(f"{address}mcp", flush=True)
        if token != os.environ.get("LANGCODE_TOKEN"):
            print(f"Authorization: Bearer {token}", flush=True)
        app = HttpApp(kernels, exposed, token, max_clients, idle, [address, *origins])
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
        await uvicorn.Server(config).serve([listener])


@with_kernel_flags
def serve(
    host: Annotated[str, typer.Option(help=_HOST_HELP)] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help=_PORT_HELP)] = 8765,
    model: ModelOption = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Accept requests for this host name too, such as data.example.com. Repeatable.",
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN",
            help="Let the pages of another site, such as https://example.com, call the API. Repeatable.",
        ),
    ] = None,
    max_sessions: Annotated[
        int | None,
        typer.Option(min=1, help="How many sessions may have a kernel at once.", show_default="64"),
    ] = None,
    sessions_per_user: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many of one user's sessions may have a kernel at once.", show_default="8"
        ),
    ] = None,
    running_per_user: Annotated[
        int | None,
        typer.Option(min=1, help="How many cells and questions one user may have running.", show_default="4"),
    ] = None,
    disk_per_user: Annotated[
        int | None,
        typer.Option(
            parser=parse_size,
            metavar="SIZE",
            help="The space that one user's sessions may take.",
            show_default="10G",
        ),
    ] = None,
    idle: Annotated[
        timedelta | None,
        duration_option(
            "Save a session and end its kernel when it has been unused for this long.",
            show_default="1h",
        ),
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            file_okay=False,
            envvar="LANGCODE_STATE_DIR",
            help="Keep sessions in this folder. Several servers may share it.",
            show_default="in your data folder",
        ),
    ] = None,
    retention: Annotated[
        timedelta | None,
        duration_option(
            "Delete a session, with its files, when it has been unused for this long.", show_default="never"
        ),
    ] = None,
    temporary: Annotated[
        bool,
        typer.Option(
            "--temporary",
            help="Keep nothing: delete each session when it is idle, and when the server stops.",
        ),
    ] = False,
    authenticate: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="Serve many users, in sandboxes. The function takes a request, and returns its user's id or None.",
        ),
    ] = None,
    setup: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="A function that takes a user's id, and returns the SessionSetup that their kernels start with.",
        ),
    ] = None,
    worker_host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="If servers on several machines share --state-dir: this machine's address on their private network.",
        ),
    ] = None,
    grace: Annotated[
        timedelta | None,
        duration_option(
            "After SIGTERM or SIGHUP, give running cells this long to finish.", show_default="20s"
        ),
    ] = None,
    allow_model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Let a session choose this model instead of --model. Repeatable."),
    ] = None,
    timeout: Annotated[timedelta | None, timeout_option("10m")] = None,
    cwd: CwdOption = None,
    *,
    flags: KernelFlags,
) -> None:
    """Run the web app: a page and an HTTP API for running code and asking the agent.

    Clients need a token. Set it in LANGCODE_TOKEN, or a new one is made and printed as part of the address.

    Anyone who has the token can run code with your permissions, unless you pass --sandbox or --url.
    """
    from langcode.frontends.web import WebLimits, create_app
    from langcode.jupyter import KernelPool

    with needs_extra("web", "langcode serve"):
        from langcode.frontends.web._shutdown import DrainingServer

    if authenticate is not None and flags.url is None:
        flags = dataclasses.replace(flags, sandbox=True)
    options = flags.options(cwd)
    state_dir = None if temporary else state_dir or _default_state_dir(cwd, is_remote=flags.url is not None)
    # `create_app` has a `token` of its own, and takes the Jupyter server's as `jupyter_token`.
    keywords = {name: value for name, value in options.items() if name != "token"}
    if timeout is not None:
        keywords["timeout"] = timeout
    given_token = os.environ.get("LANGCODE_TOKEN")
    token = given_token or secrets.token_urlsafe(24)
    limits = WebLimits(
        sessions=max_sessions or WebLimits.sessions,
        idle=idle or WebLimits.idle,
        grace=grace or WebLimits.grace,
        retention=retention,
        sessions_per_user=sessions_per_user or WebLimits.sessions_per_user,
        running_per_user=running_per_user or WebLimits.running_per_user,
        disk_bytes_per_user=WebLimits.disk_bytes_per_user if disk_per_user is None else disk_per_user,
    )
    listener, address = listen(host, port)
    with listener:
        app = create_app(
            token,
            authenticate=_import_function("--authenticate", authenticate),
            setup=_import_function("--setup", setup),
            model=model,
            allowed_hosts=[urlsplit(address).netloc, *(allow_host or ())],
            allowed_origins=allow_origin or (),
            web_limits=limits,
            state_dir=state_dir,
            worker_host=worker_host,
            allowed_models=allow_model or (),
            jupyter_token=options.get("token"),
            **keywords,
        )
        # Starting a kernel now reports a wrong flag at once, and makes the first session start sooner.
        with KernelPool(size=1, **options):
            pass
        print(address if given_token else f"{address}#token={token}", flush=True)
        typer.echo("Open that address in a browser. Ctrl-C stops the server.", err=True)
        if state_dir is not None:
            typer.echo(f"Sessions are kept in {state_dir}.", err=True)
        DrainingServer(app).run([listener])


def _default_state_dir(cwd: Path | None, *, is_remote: bool) -> Path:
    """Return a folder in the user's data folder.

    Each --cwd has its own, so that a session never resumes among another project's files. So do remote kernels, so
    that this machine never runs the pickles that one of them made.
    """
    import platformdirs

    name = "remote-sessions" if is_remote else "sessions"
    if cwd is not None:
        name += f"-{hashlib.sha256(bytes(cwd.expanduser().resolve())).hexdigest()[:12]}"
    return platformdirs.user_data_path("langcode", appauthor=False) / name


def _import_function(flag: str, name: str | None) -> Any:
    """Import MODULE:FUNCTION. As with uvicorn, the module may be in the current folder."""
    from uvicorn.importer import ImportFromStringError, import_from_string

    if name is None:
        return None
    sys.path.insert(0, os.getcwd())
    try:
        return import_from_string(name)
    except ImportFromStringError as error:
        raise UsageError(f"{flag} cannot be {name!r}. {error}") from None


def server(
    cwd: Annotated[
        Path | None, typer.Option(help="The folder that the kernels work in. Default: the current folder.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The port to listen on. Default: any free port.")
    ] = None,
    json_lines: Annotated[bool, typer.Option("--json", help="Print the URL and token as JSON.")] = False,
) -> None:
    """Run a Jupyter server that other commands can use with --url.

    It accepts connections from this machine only, prints its URL and token, and runs until Ctrl-C.

    For langcode's web page, use 'langcode serve'.
    """
    from langcode.jupyter import JupyterServer

    # Exit cleanly, so that kernels flush their open files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with JupyterServer.launch(cwd=cwd, port=port) as running:
        if json_lines:
            print(json.dumps({"url": running.url, "token": running.token}), flush=True)
        else:
            print(
                f"A Jupyter server is running at {running.url}. Ctrl-C stops it and its kernels. To use it:\n\n"
                f"    {'set' if sys.platform == 'win32' else 'export'} JUPYTER_TOKEN={running.token}\n"
                f'    langcode run --url {running.url} -c "print(6 * 7)"',
                flush=True,
            )
        running.wait()


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Open a listening socket. Return it with the URL at which a client on this machine can reach it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    name = _LOOPBACK_FOR.get(host, host)
    if ":" in name:
        name = f"[{name}]"
    url = f"http://{name}:{bound.getsockname()[1]}/"
    # Nagle's algorithm delays events by 40 ms. asyncio turns it off only for a socket whose protocol is set to TCP,
    # and `create_server` leaves the protocol at 0.
    return socket.socket(family, kind, protocol, bound.detach()), url
