"""`langcode server`."""

from __future__ import annotations

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer


def register(app: typer.Typer) -> None:
    app.command()(server)


def server(
    cwd: Annotated[Path | None, typer.Option(help="The kernels' working folder. Default: this one.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: a free one.")] = None,
    json_lines: Annotated[bool, typer.Option("--json", help="Print the URL and token as JSON.")] = False,
) -> None:
    """Run a Jupyter server on loopback until Ctrl-C, and print its URL and token."""
    from langcode.jupyter import JupyterServer

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # So that kernels get to save their open files.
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
