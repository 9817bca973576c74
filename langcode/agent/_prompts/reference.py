"""Finding the documentation and the tools that match an error, beyond those that the model has been shown.

They go at the end of a retry. The start of the request then stays the same, and a server can reuse its cache of it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from langcode._support.text import fence, paragraphs
from langcode.tools import Catalog, Tool

if TYPE_CHECKING:
    from langcode.context import Docs

_TOOLS_FOUND = 5
_ERROR_CHARS = 600


async def more_for_error(error: str, docs: str | Docs | None, tools: Mapping[str, Tool], shown: str) -> str:
    """Return the passages and the tools' stubs that match the error, except for those in the text `shown`."""
    passages = "" if docs is None or isinstance(docs, str) else await _passages(error, docs, shown)
    catalog = Catalog(tools)
    found = catalog.search(error, _TOOLS_FOUND) if catalog.is_large else []
    stubs = [stub for name in found if (stub := Catalog({name: tools[name]}).describe()) not in shown]
    return paragraphs(
        passages and f"<documentation>\n{passages}\n</documentation>",
        f"These functions are defined too:\n{fence(paragraphs(*stubs))}" if stubs else "",
    )


async def _passages(error: str, docs: Docs, shown: str) -> str:
    if docs.pages and len(docs.text) <= docs.max_chars:
        return ""  # The model has been shown every page.
    kept: list[str] = []
    # A traceback names its cause last.
    for passage in map(str, await docs.asearch(error[-_ERROR_CHARS:])):
        if passage not in shown and sum(map(len, [*kept, passage])) <= docs.max_chars // 2:
            kept.append(passage)
    return paragraphs(*kept)
