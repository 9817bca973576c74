"""Turns the bytes of a page into text, and collects the pages of one `Docs.load` within its limits."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from langcode._support.clear_errors import needs_extra
from langcode._support.loops import call_user
from langcode._support.text import clip
from langcode.errors import DocsError, MissingExtraError

if TYPE_CHECKING:
    from turbohtml import Document

Extractor = str | Callable[[str], str | Awaitable[str]]
Format = Literal["html", "text", "notebook", "pdf"]

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".md", ".markdown", ".mdx", ".rst", ".txt"), "text"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".ipynb": "notebook",
    ".pdf": "pdf",
}

_OUTPUT_CHARS = 1000
# The first of these selectors that matches is taken as the page's main content. We do not look for the
# densest text, as article extractors do: on an API page that keeps one example and drops the rest.
_CONTENT = ("[role=main]", "main", "body")
_NOT_CONTENT = "script, style, noscript, template, svg, nav, button, [role=navigation], [role=search]"
_AROUND_CONTENT = "body > header, body > footer, body > aside"
_DECORATION = ".headerlink, .hash-link, .viewcode-link, .linenos, .lineno"

_MAX_PAGE_BYTES = 64 * 2**20


def parse_html(content: bytes, encoding: str | None = None) -> Document:
    with needs_extra("docs", "Reading HTML"):
        import turbohtml

    return turbohtml.parse(content, encoding=encoding, positions=False)


async def extract(content: bytes, form: Format, extractor: Extractor | None, encoding: str | None) -> str:
    """Return the text of a page.

    If `extractor` is a function, it has the last word. It is given the HTML source of an HTML page, and the
    plain text of any other page. If it is a CSS selector, it applies to HTML pages only.
    """
    if form == "html" and not callable(extractor):
        return await call_user(_html_to_markdown, content, encoding, extractor)
    if form == "html":
        text = content.decode(parse_html(content, encoding).encoding or "utf-8", "replace")
    elif form == "pdf":
        text = await call_user(_pdf_to_text, content)
    else:
        with io.TextIOWrapper(io.BytesIO(content), encoding or "utf-8") as file:
            text = file.read().removeprefix("\ufeff")
        if form == "notebook":
            text = _notebook_to_markdown(text)
    if not callable(extractor):
        return text
    extracted: object = await call_user(extractor, text)
    if not isinstance(extracted, str):
        raise DocsError(f"The extractor returned {type(extracted).__name__}, not a string.")
    return extracted


def _html_to_markdown(content: bytes, encoding: str | None, selector: str | None) -> str:
    """Return the page's main content, or the elements that match `selector`, as Markdown."""
    page = parse_html(content, encoding)
    from turbohtml import Element, Markdown

    style = Markdown(
        inline=Markdown.Inline(ignore_emphasis=True),
        links=Markdown.Links(ignore=True),
        images=Markdown.Images(mode="ignore"),
        tables=Markdown.Tables(cell_blocks="text"),
        escaping=Markdown.Escaping(mode="none", asterisks=False, underscores=False),
    )
    page.remove(_DECORATION)
    # Code with line numbers is laid out as an HTML table. A Markdown table cell holds only one line, so the
    # table is unwrapped to keep the code's line breaks.
    for table in page.select("table:has(pre)"):
        table.strip_tags("thead, tbody, tr, td, th").unwrap()
    # Sphinx puts a whole module under one heading. Adding a heading for each function and class lets every
    # passage say which name it describes.
    for term in page.select("dl > dt.sig[id]:first-child"):
        heading = Element("h6" if term.closest("dd") else "h5")
        heading.text = str(term.attrs["id"])
        term.insert_before(heading)
    if selector is None:
        page.remove(f"{_NOT_CONTENT}, {_AROUND_CONTENT}")
        parts = next(filter(None, map(page.select, _CONTENT)), [])[:1]
    elif not (parts := page.select(selector)):
        raise DocsError(f"Nothing in the page matches the selector {selector!r}.")
    return "\n\n".join(part.to_markdown(style) for part in parts)


def _pdf_to_text(content: bytes) -> str:
    with needs_extra("docs", "Reading PDF"):
        from pypdf import PdfReader

    texts = (page.extract_text().strip() for page in PdfReader(io.BytesIO(content)).pages)
    text = "\n\n".join(f"# Page {number}\n\n{text}" for number, text in enumerate(texts, 1) if text)
    if not text:
        raise DocsError("The PDF holds no text. A scanned one needs OCR first.")
    return text


def _notebook_to_markdown(source: str) -> str:
    import nbformat

    notebook = nbformat.reads(source, as_version=4)
    language = notebook.metadata.get("kernelspec", {}).get("language", "python")
    parts = []
    for cell in notebook.cells:
        if cell.cell_type != "code":
            parts.append(cell.source)
        elif cell.source.strip():
            parts.append(_fenced(cell.source, language))
            shown = (each.get("text") or each.get("data", {}).get("text/plain", "") for each in cell.outputs)
            if output := "".join(shown).rstrip():
                parts.append(_fenced(clip(output, _OUTPUT_CHARS), "output"))
    return "\n\n".join(parts)


def _fenced(code: str, language: str) -> str:
    """Put code in a Markdown fence that is longer than any run of backticks inside the code."""
    fence = "```"
    while fence in code:
        fence += "`"
    return f"{fence}{language}\n{code}\n{fence}"


@dataclass
class LoadedPages:
    """The pages that one `Docs.load` has read so far, and the pages that it could not read.

    Attributes:
        pages: The text of each page, by the page's name.
        failures: The reason why each other page was not read, by the page's name.
    """

    max_pages: int
    max_bytes: int
    on_progress: Callable[[int, int], None]
    """Called with the number of pages that are finished, and the number found so far."""
    pages: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    _found: int = 0
    _done: int = 0
    _bytes: int = 0

    def reserve_pages(self, source: str, count: int) -> int:
        """Return how many of `count` more pages fit within the limits, and count those pages as found.

        If some do not fit, `source` is listed in `failures`.
        """
        room = 0 if self._bytes > self.max_bytes else min(count, self.max_pages - self._found)
        self._found += room
        if room < count:
            over = self._bytes > self.max_bytes
            limit = f"max_bytes={self.max_bytes}" if over else f"max_pages={self.max_pages}"
            self.failures[source] = f"Not read to its end: the load reached {limit}."
        return room

    def count_bytes(self, size: int, page_size: int) -> None:
        """Count bytes that were just read, and raise `DocsError` if the page or the whole load is too large.

        Args:
            size: The number of new bytes.
            page_size: The size of the page so far, including the new bytes.
        """
        if page_size > _MAX_PAGE_BYTES:
            raise DocsError(f"The page is larger than the limit of {_MAX_PAGE_BYTES >> 20} MiB.")
        self._bytes += size
        if self._bytes > self.max_bytes:
            raise DocsError(f"Not read: the load reached max_bytes={self.max_bytes}.")

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Wrap the reading of one page, so that an error fails only that page, and then report progress.

        This includes errors in a parser or in the user's extractor. A missing extra is still raised.
        """
        try:
            yield
        except MissingExtraError:
            raise
        except UnicodeDecodeError as error:
            self.failures[name] = f"The page is not {error.encoding.upper()} text."
        except DocsError as error:
            self.failures[name] = str(error)
        except (Exception, SystemExit) as error:
            self.failures[name] = f"{type(error).__name__}: {error}"
        self._done += 1
        self.on_progress(self._done, self._found)

    def add(self, name: str, text: str) -> None:
        if text.strip():
            self.pages[name] = text.strip("\n").rstrip()
