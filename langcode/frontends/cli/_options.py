"""Options that several commands share."""

from __future__ import annotations

import os
import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langcode.errors import UsageError

if TYPE_CHECKING:
    from langcode.jupyter import Jupyter

_UNITS = {"ms": "milliseconds", "s": "seconds", "m": "minutes", "h": "hours"}


def parse_duration(text: str | timedelta) -> timedelta:
    if isinstance(text, timedelta):
        return text
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h)", text.strip().lower())
    if match is None or float(match[1]) == 0:
        raise typer.BadParameter(f"{text!r} is not a duration above zero with a unit, such as 30s or 500ms.")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


TimeoutOption = Annotated[
    timedelta | None,
    typer.Option(
        "--timeout", parser=parse_duration, metavar="DURATION", help="Limit for each cell, as 30s or 500ms."
    ),
]
EnvOption = Annotated[
    str | None, typer.Option("--env", help="The kernel's Python executable or virtual environment.")
]
SandboxOption = Annotated[
    bool, typer.Option("--sandbox", help="Confine the kernel: no network, no files outside its own folder.")
]
UrlOption = Annotated[
    str | None, typer.Option("--url", help="Use this Jupyter server. Its token is read from JUPYTER_TOKEN.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON event a line.")]


def kernel_options(env: str | None, sandbox: bool, url: str | None) -> dict[str, Any]:
    """The flags as keywords for `KernelPool`: those of `Jupyter.remote` with a URL, else of `local`."""
    from langcode.jupyter import Sandbox

    if url is None:
        return {"env": env, "sandbox": Sandbox() if sandbox else None}
    if env is not None or sandbox:
        raise UsageError("--env and --sandbox are for local kernels, and cannot go with --url.")
    return {"url": url, "token": os.environ.get("JUPYTER_TOKEN")}


def open_kernel(
    env: str | None, sandbox: bool, url: str | None, kernel_name: str | None = None, **local: Any
) -> Jupyter:
    """The session that the flags ask for. `local` holds further options for a local kernel."""
    from langcode.jupyter import Jupyter

    options = kernel_options(env, sandbox, url)
    options["kernel_name"] = kernel_name
    return Jupyter.local(**options, **local) if url is None else Jupyter.remote(**options)
