"""Writing an autogram's picture to a file."""

import os
from pathlib import Path

from langcode.autograms._autogram import Autogram
from langcode.autograms._picture.page import as_frame, draw


class _PagePath(type(Path())):  # type: ignore[misc]
    """The path of a page, which a notebook shows as the page."""

    def _repr_html_(self) -> str | None:
        is_page = self.suffix == ".html" and self.is_file()
        return as_frame(self.read_text(encoding="utf-8")) if is_page else None

    def __repr__(self) -> str:
        return repr(Path(self))


def visualize_autogram(
    autogram: Autogram, root_path: str | os.PathLike[str] = "autogram", filter_category: str | None = None
) -> Path:
    """Write an autogram's graph as a web page that needs no network.

    Args:
        autogram: What to draw.
        root_path: The page's path, to which `.html` is added.
        filter_category: Draw only the nodes with this `state_category`.

    Returns:
        The page's path, which a notebook shows as the page.

    Raises:
        MissingExtraError: The `graph` extra is not installed.
        UsageError: No node has that category, or there are too many to draw.
    """
    path: Path = _PagePath(f"{os.fspath(root_path).removesuffix('.html')}.html")
    page = draw(autogram._program, path.stem, filter_category)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
    return path
