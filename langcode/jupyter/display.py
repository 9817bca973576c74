"""Showing what cells put out: in a page, a notebook file, or a notebook of your own."""

from langcode.jupyter._output.bundles import image_of, readable
from langcode.jupyter._output.display import TrustedBundle, inert, markdown_html, show_events
from langcode.jupyter._output.notebook import Outputs, write_notebook

__all__ = [
    "Outputs",
    "TrustedBundle",
    "image_of",
    "inert",
    "markdown_html",
    "readable",
    "show_events",
    "write_notebook",
]
