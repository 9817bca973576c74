"""`langcode doctor`."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import platform
import textwrap
from typing import Annotated

import typer

_NAME_COLUMNS = 22


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    env: Annotated[
        str | None, typer.Option(help="A Python executable or virtual environment to try.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="A Jupyter server to try, with the token in JUPYTER_TOKEN.")
    ] = None,
    json_lines: Annotated[bool, typer.Option("--json", help="Print each finding as a line of JSON.")] = False,
) -> None:
    """Try each feature that depends on this machine, and say what fails, why, and what to do.

    The exit code is 2 if no kernel can be started, locally or at the given URL.
    """
    from langcode.frontends._cli.examining import examine_extras, examine_local, examine_remote

    if not json_lines:
        print(f"Python {platform.python_version()} on {platform.system()} {platform.release()}\n", flush=True)
    remote = examine_remote(url, os.environ.get("JUPYTER_TOKEN")) if url else ()
    failed = set()
    for finding in itertools.chain(examine_local(env), remote, examine_extras()):
        if json_lines:
            print(json.dumps(dataclasses.asdict(finding)), flush=True)
        else:
            head = f"{'ok' if finding.works else 'NO'}  {finding.name:<{_NAME_COLUMNS}}"
            text = textwrap.indent(f"{finding.detail}\n{finding.cure}".strip(), " " * len(head))
            print(head + text.lstrip(), flush=True)
        if not finding.works:
            failed.add(finding.name)
    if failed & {"local kernels", "remote kernels"}:
        raise typer.Exit(2)
