"""`langcode run`."""

from pathlib import Path
from typing import Annotated

import typer

from langcode.frontends._cli.options import (
    JsonOption,
    KernelFlags,
    StateOption,
    TimeoutOption,
    with_kernel_flags,
)
from langcode.frontends._cli.output import DEFAULT_IMAGES


def register(app: typer.Typer) -> None:
    app.command()(run)


@with_kernel_flags
def run(
    file: Annotated[str | None, typer.Argument(help="A script, a notebook, or - for standard input.")] = None,
    code: Annotated[str | None, typer.Option("-c", "--code", help="Run this code instead of a file.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write the executed notebook here.")
    ] = None,
    images: Annotated[Path, typer.Option(help="The folder to save images in.")] = DEFAULT_IMAGES,
    kernel: Annotated[str | None, typer.Option(help="A kernelspec's name, such as bash.")] = None,
    state: StateOption = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Run it, list what it changed, and undo that."),
    ] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Let a dry run use the network, although that cannot be undone."),
    ] = False,
    timeout: TimeoutOption = None,
    json_lines: JsonOption = False,
    *,
    flags: KernelFlags,
) -> None:
    """Run a script or a notebook in a kernel, with live output. A notebook stops at its first error."""
    from langcode.frontends._cli.running import run_source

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
