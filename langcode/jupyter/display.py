"""Show the output of cells in your own page, terminal or notebook, or write it to a notebook file.

- As plain text or a picture: `readable` and `image_of`.
- As HTML that is safe to show: `inert` for a display, and `markdown_html` for a model's answer.
- In the notebook that you are working in: `show_events`.
- In an .ipynb file: `Notebook`, `Outputs` and `write_notebook`.
"""

import os
from pathlib import Path
from typing import Any

from langcode._support.clear_errors import naming_shortage
from langcode._support.files import replacing
from langcode.jupyter._output.bundles import readable
from langcode.jupyter._output.events import Outputs, image_of, show_events
from langcode.jupyter._output.inert import TrustedBundle, inert, markdown_html
from langcode.jupyter._output.notebook import Notebook

__all__ = [
    "Notebook",
    "Outputs",
    "TrustedBundle",
    "image_of",
    "inert",
    "markdown_html",
    "readable",
    "show_events",
    "write_notebook",
]


def write_notebook(notebook: dict[str, Any], path: str | os.PathLike[str]) -> Path:
    """Write a notebook to an .ipynb file. An existing file is replaced only once the new one is complete.

    Args:
        notebook: The notebook in version 4 of the format, with `cells`, `metadata`, `nbformat` and
            `nbformat_minor`. `Notebook` makes one, and `Outputs` makes the `outputs` of a cell.
        path: Where to write it.

    Returns:
        The file's path.
    """
    import nbformat

    text = nbformat.writes(nbformat.from_dict(notebook))
    with naming_shortage(), replacing(path) as file:
        file.write(text.encode() + b"\n")
    return Path(path)
