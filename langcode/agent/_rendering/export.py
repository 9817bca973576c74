"""A run's code as a script or a notebook that stands alone."""

# mypy: allow-untyped-calls
from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from langcode._support.files import replacing
from langcode.agent._source import parse_python, split_imports
from langcode.jupyter import ExecutionEvent
from langcode.jupyter import display as notebooks


def write_script(about: str, sources: Sequence[str], path: Path) -> Path:
    """Write the cells one after another, under `about` as a comment."""
    comment = "\n".join(f"# {line}".rstrip() for line in about.splitlines())
    cells = [split_imports(_as_python(source)) for source in sources]
    # Python takes these only at the top of a file, where a kernel takes them in any cell.
    futures = [
        line for imports, _ in cells for line in imports.split("\n") if line.startswith("from __future__")
    ]
    parts = [comment, "\n".join(dict.fromkeys(futures))]
    for imports, code in cells:
        parts += ["\n".join(line for line in imports.split("\n") if line not in futures), code]
    with replacing(path) as file:
        file.write("\n\n".join(filter(None, parts)).encode(errors="replace") + b"\n")
    return path


def write_notebook(about: str, sources: Sequence[str], events: Sequence[ExecutionEvent], path: Path) -> Path:
    """Write the cells, with `about` before the last one and `events` as its output."""
    from nbformat import v4

    count = len(sources)
    cells = [
        *(v4.new_code_cell(source) for source in sources[:-1]),
        # Markdown passes HTML on, and these words are the user's and the model's.
        v4.new_markdown_cell(about.replace("<", "&lt;").replace("![", "!\\[")),
        v4.new_code_cell(sources[-1], execution_count=count)
        | {"outputs": notebooks.Outputs().of_cell(events, count)},
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return notebooks.write_notebook(v4.new_notebook(metadata={"kernelspec": kernel}) | {"cells": cells}, path)


def _as_python(source: str) -> str:
    """Magics become calls of `get_ipython()`, as nbconvert writes them."""
    try:
        parse_python(source)
    except SyntaxError:
        from IPython.core.inputtransformer2 import TransformerManager

        return str(TransformerManager().transform_cell(source))
    return source
