"""Options of the two commands that serve kernels to others."""

from pathlib import Path
from typing import Annotated, Any

import typer

from langcode.errors import UsageError
from langcode.frontends.cli._options import kernel_options

CwdOption = Annotated[
    Path | None,
    typer.Option("--cwd", exists=True, file_okay=False, help="The working folder. Default: a temporary one."),
]


def served_options(env: str | None, sandbox: bool, url: str | None, cwd: Path | None) -> dict[str, Any]:
    """The flags as keywords for `KernelPool`."""
    if cwd is not None and url is not None:
        raise UsageError("--cwd is for local kernels, and cannot go with --url.")
    return kernel_options(env, sandbox, url) | ({} if cwd is None else {"cwd": cwd})
