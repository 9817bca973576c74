"""The flags of `langcode run`. `scripts.py` does the work."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from langcode.frontends._cli.flags import (
    JsonOption,
    KernelFlags,
    StateOption,
    timeout_option,
    with_kernel_flags,
)
from langcode.frontends._cli.printing import DEFAULT_IMAGES


@with_kernel_flags
def run(
    file: Annotated[
        str | None,
        typer.Argument(
            help="A Python script or a .ipynb notebook. Give - to read a script from standard input."
        ),
    ] = None,
    code: Annotated[
        str | None, typer.Option("-c", "--code", metavar="CODE", help="Run this code instead of a file.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", help="Write the code and its output to this .ipynb file, even after an error."
        ),
    ] = None,
    images: Annotated[
        Path, typer.Option(help="The folder to save plots and other images in.")
    ] = DEFAULT_IMAGES,
    kernel: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Use this installed Jupyter kernel, such as bash, instead of Python."
        ),
    ] = None,
    state: StateOption = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Run the code, list the variables and files that it changed, and undo those changes. "
            "Network connections are refused.",
        ),
    ] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="With --dry-run: allow network connections, which cannot be undone."),
    ] = False,
    timeout: Annotated[timedelta | None, timeout_option("no limit")] = None,
    json_lines: JsonOption = False,
    *,
    flags: KernelFlags,
) -> None:
    """Run a script or a notebook in a kernel, and show its output as it comes.

    A script runs as one cell. A notebook runs cell by cell, and stops at the first error.
    """
    from langcode.frontends._cli.scripts import run_source

    run_source(
        file,
        code,
        output=output,
        images=images,
        kernel=kernel,
        state=state,
        dry_run=dry_run,
        force=force,
        track_files=flags.track_files,
        timeout=timeout,
        json_lines=json_lines,
        open_session=flags.open,
    )
