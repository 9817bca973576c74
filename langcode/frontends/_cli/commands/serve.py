"""`langcode serve`."""

import os
import secrets
from datetime import timedelta
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from langcode._support.extras import needs_extra
from langcode.frontends._cli.listening import listen
from langcode.frontends._cli.options import (
    CwdOption,
    KernelFlags,
    TimeoutOption,
    parse_duration,
    with_kernel_flags,
)


def register(app: typer.Typer) -> None:
    app.command()(serve)


@with_kernel_flags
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
        typer.Option(
            parser=parse_duration, metavar="DURATION", help="Park or close a session unused for this long."
        ),
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            file_okay=False, help="Park sessions here when idle and at shutdown. Workers may share it."
        ),
    ] = None,
    grace: Annotated[
        timedelta | None,
        typer.Option(
            parser=parse_duration, metavar="DURATION", help="How long cells may go on after SIGTERM."
        ),
    ] = None,
    allow_model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another model that a session may choose.")
    ] = None,
    timeout: TimeoutOption = None,
    cwd: CwdOption = None,
    *,
    flags: KernelFlags,
) -> None:
    """Serve kernels and the agent over HTTP, with a page to use them from.

    The token is LANGCODE_TOKEN, or a new one. Whoever has it runs code as you, unless you pass --sandbox.
    """
    from langcode.frontends.web import WebLimits, create_app
    from langcode.jupyter import KernelPool

    with needs_extra("web", "langcode serve"):
        from langcode.frontends.web._server import DrainingServer

    options = flags.options(cwd)
    keywords = {name: value for name, value in options.items() if name != "token"}
    if timeout is not None:
        keywords["timeout"] = timeout
    given_token = os.environ.get("LANGCODE_TOKEN")
    token = given_token or secrets.token_urlsafe(24)
    limits = WebLimits(
        sessions=max_sessions or WebLimits.sessions,
        idle=idle or WebLimits.idle,
        grace=grace or WebLimits.grace,
    )
    listener, address = listen(host, port)
    with listener:
        app = create_app(
            token,
            model=model,
            allowed_hosts=[urlsplit(address).netloc, *(allow_host or ())],
            allowed_origins=allow_origin or (),
            web_limits=limits,
            state_dir=state_dir,
            allowed_models=allow_model or (),
            jupyter_token=options.get("token"),
            **keywords,
        )
        # A wrong flag fails now, and the first session finds a kernel to fork from.
        with KernelPool(size=1, **options):
            pass
        print(address if given_token else f"{address}#token={token}", flush=True)
        typer.echo("Open that address in a browser. Ctrl-C stops the server.", err=True)
        DrainingServer(app).run([listener])
