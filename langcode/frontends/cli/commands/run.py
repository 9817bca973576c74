"""`langcode run`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langcode.errors import CellTimeoutError, KernelError, UsageError
from langcode.frontends.cli._options import JsonOption, KernelFlags, TimeoutOption, with_kernel_flags
from langcode.frontends.cli._output import DEFAULT_IMAGES, EventPrinter
from langcode.frontends.cli._sources import as_notebook, read_notebook, read_script
from langcode.frontends.cli._state import StateOption, load_state, save_state, tracking_beside

if TYPE_CHECKING:
    from langcode.jupyter import Jupyter

_AS_SCRIPT = (
    "import os, sys; cells['__file__'] = sys.argv[0] = path; sys.path.insert(0, os.path.dirname(path))"
)
_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
_WIDGET_SECONDS = 60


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
        typer.Option("--dry-run", help="Run it, list what it changed, and undo that in the working folder."),
    ] = False,
    timeout: TimeoutOption = None,
    json_lines: JsonOption = False,
    *,
    flags: KernelFlags,
) -> None:
    """Run a script or a notebook in a kernel, with live output. A notebook stops at its first error."""
    from langcode.jupyter.output.notebook import write_notebook

    if (file is None) == (code is None):
        raise UsageError("Give a FILE to run, or -c CODE, but not both.")
    if output is not None and (output.is_dir() or output.suffix.lower() != ".ipynb"):
        raise UsageError(f"--output writes a notebook, so it takes a file that ends in .ipynb, not {output}.")
    is_notebook = file is not None and file.lower().endswith(".ipynb")
    if file is not None and is_notebook:
        notebook = read_notebook(file)
    else:
        notebook = as_notebook(read_script(file) if file else code or "")
    spec = notebook["metadata"].get("kernelspec", {})
    kernel = kernel or (spec.get("name") if spec.get("language", "python").lower() != "python" else None)
    tracking = {"track_files": tracking_beside(images)} if dry_run or flags.track_files else {}

    with flags.open(kernel_name=kernel, **tracking) as jupyter:
        load_state(jupyter, state)
        if file not in (None, "-") and not is_notebook and kernel is None:
            path = str(Path(file or "").absolute())
            jupyter.evaluate(f"exec({_AS_SCRIPT!r}, {{'cells': globals(), 'path': {path!r}}})")
        try:
            with contextlib.ExitStack() as stack:
                if dry_run or flags.track_files:
                    stack.enter_context(_undoing(jupyter, always=dry_run, json_lines=json_lines))
                if is_notebook:
                    stack.enter_context(_keeping_widgets(jupyter, notebook))
                _run_cells(jupyter, notebook, timeout, EventPrinter(json_lines, images), json_lines)
        finally:
            if output is not None:
                write_notebook(notebook, output)
        if not dry_run:
            save_state(jupyter, state)


def _run_cells(
    jupyter: Jupyter,
    notebook: dict[str, Any],
    timeout: timedelta | None,
    show: EventPrinter,
    json_lines: bool,
) -> None:
    from langcode.jupyter.output.notebook import Outputs

    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    cells = [cell for cell in cells if cell["source"].strip() and not _is_tagged(cell, "skip-execution")]
    for cell in cells:
        cell.update(outputs=[], execution_count=None)
    outputs = Outputs()
    for count, cell in enumerate(cells, 1):
        stream = jupyter.stream_cell(cell["source"], timeout)
        try:
            for event in stream:
                show(event)
        except CellTimeoutError:
            raise typer.Exit(124) from None
        finally:
            stream.close()
            result = stream.result
            cell.update(outputs=outputs.of_cell(result.events, count), execution_count=count)
            if json_lines:
                print(dataclasses.replace(result, events=[]).to_json(), flush=True)
        if result.status in ("ok", "error") and _is_tagged(cell, "raises-exception"):
            continue
        if result.error:
            raise typer.Exit(1)
        if result.exit_code == 0:
            return


def _is_tagged(cell: dict[str, Any], tag: str) -> bool:
    return tag in cell["metadata"].get("tags", ())


@contextlib.contextmanager
def _undoing(jupyter: Jupyter, *, always: bool, json_lines: bool) -> Iterator[None]:
    """List what the block changed and undo it: always, or only if it fails."""
    from langcode._concurrency import callers
    from langcode._events import to_record
    from langcode.jupyter.adapter import ExecutorAdapter

    adapter, is_kept = ExecutorAdapter(jupyter), False
    with jupyter.checkpoint(exact=False) as point:
        before = callers.run(adapter.snapshot, point)
        try:
            yield
            is_kept = not always
        finally:
            if not is_kept:
                try:
                    changes = callers.run(adapter.changes, before)
                finally:
                    report = jupyter.restore(point)
                if json_lines:
                    fields = dataclasses.asdict(changes) | {"files_left": dict(report.files_left)}
                    print(to_record("changes", fields), flush=True)
                else:
                    typer.secho("── Changes, now undone ──", err=True, bold=True)
                    typer.echo(f"{changes}\n{report}".strip(), err=True)


@contextlib.contextmanager
def _keeping_widgets(jupyter: Jupyter, notebook: dict[str, Any]) -> Iterator[None]:
    """Do for ipywidgets what a notebook's page would, and put their state in the notebook."""
    from langcode._concurrency import callers
    from langcode.jupyter.adapter import ExecutorAdapter

    def call(function: str) -> Any:
        with contextlib.suppress(KernelError):  # The kernel is not Python's, or has died.
            return callers.run(
                ExecutorAdapter(jupyter).call, f"frontends.kernel.widgets:{function}", _WIDGET_SECONDS
            )

    has_widgets = call("capture")
    try:
        yield
    finally:
        if has_widgets and (state := call("state")):
            notebook["metadata"]["widgets"] = {_WIDGET_STATE: state}
