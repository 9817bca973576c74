"""`langcode serve`."""

import os
import secrets
import socket
from datetime import timedelta
from typing import Annotated

import typer

from langcode._extras import needs_extra
from langcode.errors import UsageError
from langcode.frontends.cli._options import EnvOption, SandboxOption, TimeoutOption, UrlOption, parse_duration
from langcode.frontends.cli._serving import CwdOption, served_options

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def register(app: typer.Typer) -> None:
    app.command()(serve)


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8765,
    model: Annotated[str | None, typer.Option(help="The model's name. Default: LANGCODE_MODEL.")] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name that clients may use for this server.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Another site whose pages may call the API.")
    ] = None,
    max_sessions: Annotated[int | None, typer.Option(min=1, help="How many may be open at once.")] = None,
    idle: Annotated[
        timedelta | None,
        typer.Option(parser=parse_duration, metavar="DURATION", help="Close a session unused for this long."),
    ] = None,
    timeout: TimeoutOption = None,
    cwd: CwdOption = None,
    env: EnvOption = None,
    sandbox: SandboxOption = False,
    url: UrlOption = None,
) -> None:
    """Serve kernels and the agent over HTTP, with a page to use them from.

    The token is LANGCODE_TOKEN, or a new one. Whoever has it runs code as you, unless you pass --sandbox.
    """
    from langcode.frontends.web import WebLimits, create_app

    with needs_extra("web", "langcode serve"):
        import uvicorn

    options = served_options(env, sandbox, url, cwd)
    if timeout is not None:
        options["timeout"] = timeout
    given_token = os.environ.get("LANGCODE_TOKEN")
    token = given_token or secrets.token_urlsafe(24)
    name = _EVERY_ADDRESS.get(host, host)
    app = create_app(
        token,
        model=model,
        allowed_hosts=[name, *(allow_host or ())],
        allowed_origins=allow_origin or (),
        web_limits=WebLimits(sessions=max_sessions or WebLimits.sessions, idle=idle or WebLimits.idle),
        **options,
    )
    _try_kernel(options)
    with _listen(host, port) as listener:
        address = f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}/"
        print(address if given_token else f"{address}#token={token}", flush=True)
        typer.echo("Open that address in a browser. Ctrl-C stops the server.", err=True)
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])


def _try_kernel(options: dict[str, object]) -> None:
    """A wrong flag fails now, and the first session finds a kernel to fork from."""
    from langcode.jupyter import KernelPool

    with KernelPool(size=1, max_active=None, **options):
        pass


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from error
    # asyncio turns off Nagle's algorithm, which holds events back for 40 ms, only if the protocol is named.
    return socket.socket(family, kind, protocol, bound.detach())
