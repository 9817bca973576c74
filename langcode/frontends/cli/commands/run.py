"""`langcode run`."""

from __future__ import annotations

import dataclasses
import io
import sys
import tokenize
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from langcode.errors import CellTimeoutError, DataError, UsageError
from langcode.frontends.cli._options import (
    EnvOption,
    JsonOption,
    SandboxOption,
    TimeoutOption,
    UrlOption,
    open_kernel,
)
from langcode.frontends.cli._output import DEFAULT_IMAGES, EventPrinter

_AS_SCRIPT = (
    "import os, sys; cells['__file__'] = sys.argv[0] = path; sys.path.insert(0, os.path.dirname(path))"
)


def register(app: typer.Typer) -> None:
    app.command()(run)


def run(
    file: Annotated[str | None, typer.Argument(help="A script, a notebook, or - for standard input.")] = None,
    code: Annotated[str | None, typer.Option("-c", "--code", help="Run this code instead of a file.")] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write the executed notebook here.")
    ] = None,
    images: Annotated[Path, typer.Option(help="The folder to save images in.")] = DEFAULT_IMAGES,
    kernel: Annotated[str | None, typer.Option(help="A kernelspec's name, such as bash.")] = None,
    timeout: TimeoutOption = None,
    env: EnvOption = None,
    sandbox: SandboxOption = False,
    url: UrlOption = None,
    json_lines: JsonOption = False,
) -> None:
    """Run a script or a notebook in a kernel, with live output. A notebook stops at its first error."""
    from langcode.jupyter.output.notebook import Outputs, write_notebook

    if (file is None) == (code is None):
        raise UsageError("Give a FILE to run, or -c CODE, but not both.")
    if output is not None and (output.is_dir() or output.suffix.lower() != ".ipynb"):
        raise UsageError(f"--output writes a notebook, so it takes a file that ends in .ipynb, not {output}.")
    is_notebook = file is not None and file.lower().endswith(".ipynb")
    notebook = (
        _read_notebook(file or "")
        if is_notebook
        else _as_notebook(_read_script(file) if file else code or "")
    )
    spec = notebook["metadata"].get("kernelspec", {})
    kernel = kernel or (spec.get("name") if spec.get("language", "python").lower() != "python" else None)
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    cells = [cell for cell in cells if cell["source"].strip() and "skip-execution" not in _tags(cell)]
    for cell in cells:
        cell.update(outputs=[], execution_count=None)

    show, outputs = EventPrinter(json_lines, images), Outputs()
    with open_kernel(env, sandbox, url, kernel_name=kernel) as jupyter:
        if file not in (None, "-") and not is_notebook and kernel is None:
            path = str(Path(file or "").absolute())
            jupyter.evaluate(f"exec({_AS_SCRIPT!r}, {{'cells': globals(), 'path': {path!r}}})")
        try:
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
                if result.error and not (result.status == "error" and "raises-exception" in _tags(cell)):
                    raise typer.Exit(1)
        finally:
            if output is not None:
                write_notebook(notebook, output)


def _tags(cell: dict[str, Any]) -> list[str]:
    return list(cell["metadata"].get("tags", ()))


def _read_script(file: str) -> str:
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except (SyntaxError, UnicodeError) as error:
        raise DataError(f"{file} is not text that Python can read. Save it as UTF-8. ({error})") from error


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
            warnings.simplefilter("ignore")  # About cell ids, which nbformat then supplies.
            text = data.decode("utf-8-sig")
            notebook: dict[str, Any] = nbformat.reads(text, 4, capture_validation_error=problems)
        if not all(isinstance(cell["source"], str) and cell["cell_type"] for cell in notebook["cells"]):
            raise ValueError("a cell's source is not text")
    except Exception as error:  # nbformat raises many kinds, depending on where the file is broken.
        reason = str(problems.get("ValidationError") or error.__cause__ or error).partition("\n")[0]
        raise DataError(f"{file} is not a valid notebook: {reason}") from error
    return notebook
