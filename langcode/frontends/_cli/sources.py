"""Reading the scripts and notebooks that `langcode run` is given."""

import io
import json
import sys
import tokenize
import warnings
from pathlib import Path
from typing import Any

from langcode.errors import DataError


def read_script(file: str) -> str:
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


def as_notebook(source: str) -> dict[str, Any]:
    cell: dict[str, Any] = {
        "cell_type": "code",
        "id": "script",
        "metadata": {},
        "source": source,
        "outputs": [],
        "execution_count": None,
    }
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": [cell]}


def read_notebook(file: str) -> dict[str, Any]:
    import nbformat

    data = Path(file).read_bytes()
    problems: dict[str, Exception] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About cell ids, which nbformat then supplies.
            text = json.dumps(_with_versions_repaired(json.loads(data)))
            notebook: dict[str, Any] = nbformat.reads(text, 4, capture_validation_error=problems)
        if not all(isinstance(cell["source"], str) and cell["cell_type"] for cell in notebook["cells"]):
            raise ValueError("a cell's source is not text")
    except Exception as error:  # nbformat raises many kinds, depending on where the file is broken.
        reason = str(problems.get("ValidationError") or error.__cause__ or error).partition("\n")[0]
        raise DataError(f"{file} is not a valid notebook: {reason}") from error
    return notebook


def _with_versions_repaired(notebook: Any) -> dict[str, Any]:
    """Other programs write the format's version as "4" or 4.0, or one too early for their cells' ids."""
    if not isinstance(notebook, dict):
        raise ValueError("it is not a JSON object")
    for key in notebook.keys() & {"nbformat", "nbformat_minor"}:
        try:
            notebook[key] = int(float(notebook[key]))
        except (TypeError, ValueError):
            raise ValueError(f"its {key} is {notebook[key]!r}, and not a number") from None
    if notebook.get("nbformat") == 4:
        has_ids = any(isinstance(cell, dict) and "id" in cell for cell in notebook.get("cells", ()))
        notebook["nbformat_minor"] = max(notebook.get("nbformat_minor", 0), 5 * has_ids)
    return notebook
