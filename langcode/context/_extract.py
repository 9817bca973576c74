"""The text of a page, in each format that documentation comes in."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal

from langcode._support.extras import needs_extra
from langcode._support.loops import call_user
from langcode._support.text import clip
from langcode.errors import DocsError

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
# Tried in order. Scoring by text density is not among them: on API pages it keeps one example and no more.
_CONTENT = ("[role=main]", "main", "body")
_NOT_CONTENT = "script, style, noscript, template, svg, nav, button, [role=navigation], [role=search]"
_AROUND_CONTENT = "body > header, body > footer, body > aside"
_DECORATION = ".headerlink, .hash-link, .viewcode-link, .linenos, .lineno"


def parse_html(content: bytes, encoding: str | None = None) -> Document:
    with needs_extra("docs", "Reading HTML"):
        import turbohtml

    return turbohtml.parse(content, encoding=encoding, positions=False)


async def extract(content: bytes, form: Format, extractor: Extractor | None, encoding: str | None) -> str:
    """A page's text. A function `extractor` is given an HTML page's source, and any other page's text."""
    if form == "html" and not callable(extractor):
        return await call_user(_html, content, encoding, extractor)
    if form == "html":
        text = content.decode(parse_html(content, encoding).encoding or "utf-8", "replace")
    elif form == "pdf":
        text = await call_user(_pdf, content)
    else:
        with io.TextIOWrapper(io.BytesIO(content), encoding or "utf-8") as file:
            text = file.read().removeprefix("\ufeff")
        if form == "notebook":
            text = _notebook(text)
    if not callable(extractor):
        return text
    extracted: object = await call_user(extractor, text)
    if not isinstance(extracted, str):
        raise DocsError(f"The extractor returned {type(extracted).__name__}, not a string.")
    return extracted


def _html(content: bytes, encoding: str | None, selector: str | None) -> str:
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
    # Code with line numbers is laid out as a table, whose cells cannot hold more than a line.
    for table in page.select("table:has(pre)"):
        table.strip_tags("thead, tbody, tr, td, th").unwrap()
    # Sphinx lists a whole module under one heading. With one for each name, a passage says what it is about.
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


def _pdf(content: bytes) -> str:
    with needs_extra("docs", "Reading PDF"):
        from pypdf import PdfReader

    texts = (page.extract_text().strip() for page in PdfReader(io.BytesIO(content)).pages)
    text = "\n\n".join(f"# Page {number}\n\n{text}" for number, text in enumerate(texts, 1) if text)
    if not text:
        raise DocsError("The PDF holds no text. A scanned one needs OCR first.")
    return text


def _notebook(source: str) -> str:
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
    fence = "```"
    while fence in code:
        fence += "`"
    return f"{fence}{language}\n{code}\n{fence}"
