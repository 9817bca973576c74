"""Loads documentation, and chooses the part of it that is sent to a model.

`Docs` (in `_docs.py`) is the entry point. Loading goes like this:

1. `_loading.py` decides what kind of source it was given, and reads files and folders itself.
2. `_crawl.py` reads a website, and `_modules.py` writes a page from a Python module's docstrings.
3. `_pages.py` turns HTML, PDF and notebooks into text, and collects the pages within the load's limits.

If the pages are too long to send whole, `_passages.py` splits them into passages, and `_search.py` finds the
passages that best match a question. `_archive.py` saves the pages and their search indexes to one file.
"""

from langcode.context._docs import Docs
from langcode.context._loading import Source
from langcode.context._passages import Passage

__all__ = ["Docs", "Passage", "Source"]
