"""What `langcode run` does, apart from reading its flags. It does not import typer."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.loops import callers
from langcode.errors import CellTimeoutError, KernelError, UsageError
from langcode.frontends._cli.output import DEFAULT_IMAGES, EventPrinter, tracking_beside
from langcode.frontends._cli.sources import as_notebook, read_notebook, read_script
from langcode.frontends._cli.state import StateFile
from langcode.frontends._cli.undoing import undoing
from langcode.jupyter import Jupyter
from langcode.jupyter._adapter import ExecutorAdapter
from langcode.jupyter.display import Outputs, write_notebook

_AS_SCRIPT = (
    "import os, sys; cells['__file__'] = sys.argv[0] = path; sys.path.insert(0, os.path.dirname(path))"
)
_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
_WIDGET_SECONDS = 60


def run_source(
    file: str | None = None,
    code: str | None = None,
    *,
    output: Path | None = None,
    images: Path = DEFAULT_IMAGES,
    kernel: str | None = None,
    state: Path | None = None,
    dry_run: bool = False,
    force: bool = False,
    track_files: bool | None = None,
    timeout: timedelta | None = None,
    json_lines: bool = False,
    open_session: Callable[..., Jupyter] = Jupyter.local,
) -> None:
    """The arguments are the command's flags. Raises `SystemExit` with the exit code if the code fails."""

    if (file is None) == (code is None):
        raise UsageError("Give a FILE to run, or -c CODE, but not both.")
    if output is not None and (output.is_dir() or output.suffix.lower() != ".ipynb"):
        raise UsageError(f"--output writes a notebook, so it takes a file that ends in .ipynb, not {output}.")
    if force and not dry_run:
        raise UsageError("--force is for --dry-run. Any other run is refused nothing.")
    if dry_run and track_files is False:
        raise UsageError(
            "--dry-run undoes what the code does to files, so it cannot go with --no-track-files."
        )
    is_notebook = file is not None and file.lower().endswith(".ipynb")
    if file is not None and is_notebook:
        notebook = read_notebook(file)
    else:
        notebook = as_notebook(read_script(file) if file else code or "")
    spec = notebook["metadata"].get("kernelspec", {})
    kernel = kernel or (spec.get("name") if spec.get("language", "python").lower() != "python" else None)
    tracking = {"track_files": tracking_beside(images)} if dry_run or track_files else {}
    cells, state_file = _cells_to_run(notebook), StateFile(state)

    with (
        contextlib.nullcontext() if dry_run else state_file.locked(),
        open_session(kernel_name=kernel, **tracking) as jupyter,
    ):
        state_file.load(jupyter.load)
        if file not in (None, "-") and not is_notebook and kernel is None:
            path = str(Path(file or "").absolute())
            jupyter.evaluate(f"exec({_AS_SCRIPT!r}, {{'cells': globals(), 'path': {path!r}}})")
        try:
            with contextlib.ExitStack() as stack:
                if dry_run or track_files:
                    source = "\n".join(cell["source"] for cell in cells)
                    stack.enter_context(
                        undoing(jupyter, source, dry_run=dry_run, force=force, json_lines=json_lines)
                    )
                if is_notebook:
                    stack.enter_context(_keeping_widgets(jupyter, notebook))
                show = EventPrinter(json_lines, images)
                _run_cells(jupyter, cells, timeout, show, json_lines)
        finally:
            if output is not None:
                write_notebook(notebook, output)
        if not dry_run:
            state_file.save(jupyter.save)


def _cells_to_run(notebook: dict[str, Any]) -> list[dict[str, Any]]:
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    return [cell for cell in cells if cell["source"].strip() and not _is_tagged(cell, "skip-execution")]


def _run_cells(
    jupyter: Jupyter,
    cells: list[dict[str, Any]],
    timeout: timedelta | None,
    show: EventPrinter,
    json_lines: bool,
) -> None:
    for cell in cells:
        cell.update(outputs=[], execution_count=None)
    outputs = Outputs()
    for count, cell in enumerate(cells, 1):
        stream = jupyter.stream_cell(cell["source"], timeout)
        try:
            for event in stream:
                show(event)
        except CellTimeoutError:
            raise SystemExit(124) from None
        finally:
            stream.close()
            result = stream.result
            cell.update(outputs=outputs.of_cell(result.events, count), execution_count=count)
            if json_lines:
                print(dataclasses.replace(result, events=[]).to_json(), flush=True)
        if result.status in ("ok", "error") and _is_tagged(cell, "raises-exception"):
            continue
        if result.error:
            raise SystemExit(1)
        if result.exit_code == 0:
            return


def _is_tagged(cell: dict[str, Any], tag: str) -> bool:
    return tag in cell["metadata"].get("tags", ())


@contextlib.contextmanager
def _keeping_widgets(jupyter: Jupyter, notebook: dict[str, Any]) -> Iterator[None]:
    """Do for ipywidgets what a notebook's page would, and put their state in the notebook."""

    def call(function: Callable[[], object]) -> Any:
        with contextlib.suppress(KernelError):  # The kernel is not Python's, or has died.
            return callers.run(ExecutorAdapter(jupyter).call, Call(function), _WIDGET_SECONDS)

    has_widgets = call(kernel_side.shell.widgets.capture)
    try:
        yield
    finally:
        if has_widgets and (state := call(kernel_side.shell.widgets.state)):
            notebook["metadata"]["widgets"] = {_WIDGET_STATE: state}
