"""What `langcode run` does: it reads a script or a notebook, runs the cells, and undoes them if it was asked to.

A script is treated as a notebook with one cell. This module must not import typer, so that `langcode run -c` starts
quickly. The flags are in `run.py`.
"""

import contextlib
import dataclasses
import io
import json
import re
import signal
import sys
import tokenize
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import callers
from langcode._support.records import to_record
from langcode._support.text import printable
from langcode.errors import CellTimeoutError, DataError, KernelError, UsageError
from langcode.frontends._cli.printing import DEFAULT_IMAGES, EventPrinter, tracking_without_own_files
from langcode.frontends._saved_state import StateFile
from langcode.jupyter import Changes, Jupyter, RestoreReport
from langcode.jupyter.display import Outputs, write_notebook

_AS_SCRIPT = (
    "import os, sys; cells['__file__'] = sys.argv[0] = path; sys.path.insert(0, os.path.dirname(path))"
)
"""Sets what `python script.py` would set, so that a script finds its own path and the modules beside it."""
_KERNEL_COMMAND = re.compile(r"^(%(undo|redo|changes|commit)|%%preview)\b", re.MULTILINE)
"""Only the langcode kernel can run a notebook that has one of these."""
_WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
_WIDGET_TIMEOUT = timedelta(minutes=1)
_NOT_UNDONE = 3
"""The exit code of a dry run whose code worked, but could not be fully undone."""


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
    """Run a script, a notebook or a piece of code. The arguments are the flags of `langcode run`.

    Raises:
        SystemExit: With the command's exit code, if the code fails or a dry run is not fully undone.
    """
    if (file is None) == (code is None):
        raise UsageError("Give a FILE to run, or -c CODE, but not both.")
    if output is not None and (output.is_dir() or output.suffix.lower() != ".ipynb"):
        raise UsageError(f"--output writes a notebook, so give it a name that ends in .ipynb, not {output}.")
    if force and not dry_run:
        raise UsageError(
            "--force is for --dry-run, which refuses network connections. Other runs do not need it."
        )
    if dry_run and track_files is False:
        raise UsageError(
            "--dry-run undoes what the code does to files, so it cannot go with --no-track-files."
        )
    is_notebook = file is not None and file.lower().endswith(".ipynb")
    if file is not None and is_notebook:
        notebook = _read_notebook(file)
    else:
        notebook = _as_notebook(read_script(file) if file else code or "")
    spec = notebook["metadata"].get("kernelspec", {})
    # A Python notebook runs on --env, whichever kernel it was saved with.
    if not kernel and spec.get("language", "python").lower() != "python":
        kernel = spec.get("name")
    tracking = {"track_files": tracking_without_own_files(images)} if dry_run or track_files else {}
    cells, state_file = _cells_to_run(notebook), StateFile(state)
    if is_notebook and not kernel and any(_KERNEL_COMMAND.search(cell["source"]) for cell in cells):
        kernel = "langcode"

    with (
        contextlib.nullcontext() if dry_run else state_file.locked(),
        open_session(kernel_name=kernel or None, **tracking) as jupyter,
    ):
        state_file.load(jupyter.load)
        if file not in (None, "-") and not is_notebook and not kernel:
            path = str(Path(file or "").absolute())
            jupyter.evaluate(f"exec({_AS_SCRIPT!r}, {{'cells': globals(), 'path': {path!r}}})")
        try:
            with contextlib.ExitStack() as stack:
                if dry_run or track_files:
                    source = "\n".join(cell["source"] for cell in cells)
                    stack.enter_context(
                        _undoing(jupyter, source, dry_run=dry_run, force=force, json_lines=json_lines)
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
    """Run the cells until one fails or calls `sys.exit`. Each cell's output is shown, and stored in the cell."""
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
    """Stand in for the browser that ipywidgets expects, and afterwards store the widgets' state in the notebook."""

    async def evaluate(expression: str) -> Any:
        return await jupyter.as_async().evaluate(expression, _WIDGET_TIMEOUT)

    def call(function: Callable[[], object]) -> Any:
        with contextlib.suppress(KernelError):  # The kernel does not run Python, or has died.
            return callers.run(KernelCall(function).run, evaluate)

    has_widgets = call(kernel_side.shell.widgets.capture)
    try:
        yield
    finally:
        if has_widgets and (state := call(kernel_side.shell.widgets.state)):
            notebook["metadata"]["widgets"] = {_WIDGET_STATE: state}


# Reading scripts and notebooks


def read_script(file: str) -> str:
    """Read a Python file, or standard input for "-", in the encoding that Python itself would use."""
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except (SyntaxError, UnicodeError) as error:
        raise DataError(f"{file} is not text that Python can read. Save it as UTF-8. ({error})") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{file} has a NUL byte on line {line}. If it is UTF-16, save it as UTF-8.")
    return text


def _as_notebook(source: str) -> dict[str, Any]:
    cell: dict[str, Any] = {
        "cell_type": "code",
        "id": "script",
        "metadata": {},
        "source": source,
        "outputs": [],
        "execution_count": None,
    }
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": [cell]}


def _read_notebook(file: str) -> dict[str, Any]:
    import nbformat

    data = Path(file).read_bytes()
    problems: dict[str, Exception] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # nbformat warns of missing cell ids, and then adds them.
            text = json.dumps(_with_versions_repaired(json.loads(data)))
            notebook: dict[str, Any] = nbformat.reads(text, 4, capture_validation_error=problems)
        if not all(isinstance(cell["source"], str) and cell["cell_type"] for cell in notebook["cells"]):
            raise ValueError("a cell's source is not text")
    except Exception as error:  # nbformat raises many kinds, depending on where the file is broken.
        reason = str(problems.get("ValidationError") or error.__cause__ or error).partition("\n")[0]
        raise DataError(f"{file} is not a valid notebook: {reason}") from error
    return notebook


def _with_versions_repaired(notebook: Any) -> dict[str, Any]:
    """Correct the format's version, which some programs write in ways that nbformat refuses.

    They write "4" or 4.0 for 4, or give their cells ids and yet claim a version before 4.5, which has no ids.
    """
    if not isinstance(notebook, dict):
        raise ValueError("it is not a JSON object")
    for key in notebook.keys() & {"nbformat", "nbformat_minor"}:
        try:
            notebook[key] = int(float(notebook[key]))
        except (TypeError, ValueError):
            raise ValueError(f"its {key} is {notebook[key]!r}, and not a number") from None
    if notebook.get("nbformat") == 4:
        has_ids = any(isinstance(cell, dict) and "id" in cell for cell in notebook.get("cells", ()))
        notebook["nbformat_minor"] = max(notebook.get("nbformat_minor", 0), 5 if has_ids else 0)
    return notebook


# Undoing a run


@contextlib.contextmanager
def _undoing(jupyter: Jupyter, code: str, *, dry_run: bool, force: bool, json_lines: bool) -> Iterator[None]:
    """Undo what the cells in the block changed, and list those changes. `code` is the source of all the cells.

    A dry run is always undone. Any other run is undone only if the block raises an exception.
    """
    is_kept = False
    if dry_run:
        point = jupyter.begin_trial(code, force=force)
    else:
        point = jupyter.checkpoint(exact=False, files=True, provisional=True)
    try:
        before = jupyter.take_snapshot(code, point)
        try:
            with _exiting_on_signals():
                yield
            is_kept = not dry_run
        finally:
            if not is_kept:
                try:
                    changes = jupyter.changes_since(before)
                finally:
                    report = jupyter.restore(point)
                if json_lines:
                    _print_undo_as_json(changes, report)
                else:
                    _print_undo(changes, report)
                if dry_run and point.refused:
                    print(
                        "langcode: the dry run refused something that it cannot undo. To allow it, add --force.",
                        file=sys.stderr,
                    )
    finally:
        callers.run(point.aclose)
    if not is_kept and not report.complete:
        raise SystemExit(_NOT_UNDONE)


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that the run is undone before the command exits."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _print_undo_as_json(changes: Changes, report: RestoreReport) -> None:
    fields = dataclasses.asdict(changes) | dataclasses.asdict(report) | {"complete": report.complete}
    print(to_record("changes", fields), flush=True)


def _print_undo(changes: Changes, report: RestoreReport) -> None:
    if report.complete:
        lines = ["── Changes, now undone ──", str(changes)]
    else:
        lines = ["── Changes ──", str(changes)] if changes or changes.unknown else []
        lines.append("── Not fully undone. This remains ──")
        lines += [f"  {name} is missing: {reason}" for name, reason in report.missing.items()]
        lines += [f"  {name} did not go back: {reason}" for name, reason in report.uncopied.items()]
        lines += [f"  {path} was left as it is: {reason}" for path, reason in report.files_left.items()]
        lines += [f"  {sentence}" for sentence in report.remaining]
    if report.kept:
        lines.append("── Someone else may have written these files, so their other version is kept ──")
        lines += [f"  {path}: {place}" for path, place in report.kept.items()]
    print(printable("\n".join(lines)), file=sys.stderr)
