"""Turns a MIME bundle into plain text, for a model or a terminal.

A MIME bundle is how Jupyter sends a display: a dict with the same thing in several forms, such as
`{"text/plain": " a\\n0 1", "text/html": "<table>..."}`.
"""

import contextlib
import json
import re
from html.parser import HTMLParser
from typing import Any

from langcode._support.terminal import without_codes

_PLACEHOLDER = re.compile(r"<[\w.<>]+ object(?: at 0x[0-9a-f]+)?>|<[\w.]+ at 0x[0-9a-f]+>")
"""Matches a default repr, such as `<IPython.core.display.HTML object>`, which says nothing of the content."""
_MARKUP_CHARS = 1 << 20
"""Longer HTML is cut before parsing, because parsing blocks the one thread that reads from all kernels."""


def readable(data: dict[str, Any]) -> str:
    """Return a display as plain text, as it appears in `ExecutionResult.text`.

    The plain form is used if it says something. If it is only a default repr, the text comes from the Markdown,
    LaTeX, JSON or HTML form. A picture becomes a label such as `[image]`.

    Args:
        data: The display's forms by MIME type, such as `ExecutionEvent.data`.

    Returns:
        The text, which is empty if `data` is.
    """
    forms = {mime: value for mime, value in data.items() if isinstance(value, str)}
    plain = forms.get("text/plain", "")
    is_placeholder = not plain or _PLACEHOLDER.fullmatch(plain) is not None
    if any(mime.startswith("image/") and mime != "image/svg+xml" for mime in forms):
        if is_placeholder or plain.startswith("<"):
            return f"[image: {plain.strip('<>')}]" if plain.startswith("<Figure") else "[image]"
    elif "image/svg+xml" in forms and (is_placeholder or plain.startswith("<Figure")):
        labels = " ".join(_markup_text(forms["image/svg+xml"]).split())
        return f"[SVG image: {labels}]" if labels else "[SVG image]"
    if not is_placeholder:
        return without_codes(plain)
    for mime in ("text/markdown", "text/latex"):
        if mime in forms:
            return forms[mime]
    if "application/json" in data:
        return json.dumps(data["application/json"], ensure_ascii=False)
    if "text/html" in forms:
        return _markup_text(forms["text/html"]) or "[HTML without text]"
    if "application/javascript" in forms:
        return f"[JavaScript: {forms['application/javascript']}]"
    others = ", ".join(mime for mime in data if mime != "text/plain")
    return f"[{others}]" if others else plain


class _TextExtractor(HTMLParser):
    """Collects the visible text of HTML or SVG, with a line for each block and a tab after each table cell."""

    _HIDDEN = frozenset({"script", "style", "metadata"})
    _BLOCKS = frozenset(
        {"p", "div", "br", "li", "tr", "pre", "table", "text", "h1", "h2", "h3", "h4", "h5", "h6"}
    )

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden = False
        self._in_pre = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._hidden |= tag in self._HIDDEN
        self._in_pre |= tag == "pre"
        if tag in self._BLOCKS:
            self.pieces.append("\n")
        elif tag == "img":
            self.pieces.append(dict(attrs).get("alt") or "[image]")

    def handle_endtag(self, tag: str) -> None:
        self._hidden &= tag not in self._HIDDEN
        self._in_pre &= tag != "pre"
        self.pieces.append("\n" if tag in self._BLOCKS else "\t" if tag in ("td", "th") else "")

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.pieces.append(data if self._in_pre else re.sub(r"\s+", " ", data))


def _markup_text(markup: str) -> str:
    parser = _TextExtractor()
    with contextlib.suppress(AssertionError):  # HTMLParser raises this for a malformed `<!...>`.
        parser.feed(markup[:_MARKUP_CHARS])
        if len(markup) <= _MARKUP_CHARS:
            parser.close()
    lines = (line.rstrip() for line in "".join(parser.pieces).splitlines())
    text = "\n".join(line for line in lines if line).strip()
    return text if len(markup) <= _MARKUP_CHARS else f"{text}\n[the rest of the HTML is left out]"
