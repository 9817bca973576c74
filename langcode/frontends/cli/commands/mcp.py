"""`langcode mcp`."""

import os
import signal

import typer

from langcode.frontends.cli._options import EnvOption, SandboxOption, TimeoutOption, UrlOption
from langcode.frontends.cli._serving import CwdOption, served_options


def register(app: typer.Typer) -> None:
    app.command()(mcp)


def mcp(
    timeout: TimeoutOption = None,
    cwd: CwdOption = None,
    env: EnvOption = None,
    sandbox: SandboxOption = False,
    url: UrlOption = None,
) -> None:
    """Offer a kernel to an MCP client, over standard input and output.

    The client's model runs code with your permissions, unless you pass --sandbox or --url.
    A cell may run for a minute, unless you pass --timeout.
    """
    from langcode.frontends._code_tool import DEFAULT_TIMEOUT
    from langcode.frontends._mcp import build_server
    from langcode.jupyter import KernelPool
    from langcode.jupyter.client import as_async

    with KernelPool(size=0, **served_options(env, sandbox, url, cwd)) as pool, pool.acquire() as jupyter:

        def leave(number: int, _: object) -> None:
            """The SDK reads stdin in a thread that cannot be cancelled, so it would wait for another line."""
            try:
                jupyter.close()
            finally:
                os._exit(128 + number)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, leave)
        build_server(as_async(jupyter), timeout or DEFAULT_TIMEOUT).run("stdio")
