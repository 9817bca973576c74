"""A run as a script or a notebook that stands alone."""

# mypy: allow-untyped-calls
from __future__ import annotations

from pathlib import Path

from langcode._files import replacing
from langcode.agent._records import Run, Solution
from langcode.agent._source import parse_python
from langcode.errors import UsageError
from langcode.jupyter.output import notebook as notebooks


def write_script(run: Run, path: Path) -> Path:
    solution = _solution(run)
    about = "\n\n".join(filter(None, [run.question.strip(), _warning(run), solution.prefix]))
    comment = "\n".join(f"# {line}".rstrip() for line in about.splitlines())
    cells = [Solution.from_source(_as_python(source)) for source in [*run._earlier, solution.source]]
    # Python takes these only at the top of a file, where a kernel takes them in any cell.
    futures = [
        line for cell in cells for line in cell.imports.split("\n") if line.startswith("from __future__")
    ]
    parts = [comment, "\n".join(dict.fromkeys(futures))]
    for cell in cells:
        parts += ["\n".join(line for line in cell.imports.split("\n") if line not in futures), cell.code]
    with replacing(path) as file:
        file.write("\n\n".join(filter(None, parts)).encode(errors="replace") + b"\n")
    return path


def write_notebook(run: Run, path: Path) -> Path:
    from nbformat import v4

    solution = _solution(run)
    about = "\n\n".join(filter(None, [run.question.strip(), _warning(run), solution.prefix]))
    count = len(run._earlier) + 1
    outputs = notebooks.Outputs().of_cell(run.result.events if run.result else (), count)
    cells = [
        *(v4.new_code_cell(source) for source in run._earlier),
        # Markdown passes HTML on, and these words are the user's and the model's.
        v4.new_markdown_cell(about.replace("<", "&lt;").replace("![", "!\\[")),
        v4.new_code_cell(solution.source, execution_count=count) | {"outputs": outputs},
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return notebooks.write_notebook(v4.new_notebook(metadata={"kernelspec": kernel}) | {"cells": cells}, path)


def _solution(run: Run) -> Solution:
    if run.solution is None:
        raise UsageError(f"There is nothing to export: the run ended ({run.stop_reason}) with no code.")
    return run.solution


def _warning(run: Run) -> str:
    return "" if run.success else f"This code did not pass its checks (the run ended: {run.stop_reason})."


def _as_python(source: str) -> str:
    """Magics become calls of `get_ipython()`, as nbconvert writes them."""
    try:
        parse_python(source)
    except SyntaxError:
        from IPython.core.inputtransformer2 import TransformerManager

        return str(TransformerManager().transform_cell(source))
    return source
