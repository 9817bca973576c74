"""Splits a page into passages for searching. It cuts at headings and between paragraphs, and not inside code."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

PASSAGE_CHARS = 1200
BLOCK_CHARS = 6000
"""A code block, or a paragraph with indented lines under it, stays in one passage up to this size."""

_FENCE = re.compile(r"[ \t]*(?:[-*+] +|\d+\. +)?(`{3,}(?=[^`]*$)|~{3,}(?!~))")
_HASH_HEADING = re.compile(r"(#{1,6}) +(\S.*)")
_UNDERLINE = re.compile(r"([=\-~^*#\"+])\1{2,}\s*")
_HEADING_CHARS = 200


@dataclass(frozen=True)
class Passage:
    """A part of a page.

    Attributes:
        text: The passage itself.
        source: The name of the page.
        heading: The headings above the passage, such as "Install > Linux".
    """

    text: str
    source: str = ""
    heading: str = ""

    def __str__(self) -> str:
        label = ": ".join(filter(None, [self.source, self.heading]))
        return f"[{label}]\n{self.text}" if label else self.text


@dataclass(frozen=True)
class _Heading:
    level: int
    title: str


def split_page(source: str, text: str) -> Iterator[Passage]:
    """Yield the page's passages. Paragraphs under one heading are joined, up to about `PASSAGE_CHARS`."""
    headings: list[_Heading] = []
    pending = ""

    def finished() -> Iterator[Passage]:
        if pending:
            yield Passage(pending, source, " > ".join(heading.title for heading in headings))

    for block in _blocks(text):
        if isinstance(block, _Heading):
            yield from finished()
            pending = ""
            headings = [*(above for above in headings if above.level < block.level), block]
            continue
        for piece in _pieces(block):
            # A short paragraph, such as "For example:", stays with the block that follows it.
            if len(pending) + len(piece) > PASSAGE_CHARS and len(pending) > PASSAGE_CHARS // 4:
                yield from finished()
                pending = ""
            pending = f"{pending}\n\n{piece}" if pending else piece
    yield from finished()


def _blocks(text: str) -> Iterator[str | _Heading]:
    """Yield the page's headings (Markdown or reStructuredText), paragraphs and code blocks, in order."""
    lines: list[str] = []
    fence = ""
    underlines: list[str] = []

    def finished() -> Iterator[str]:
        block = "\n".join(lines).strip("\n").rstrip()
        lines.clear()
        if block and not _UNDERLINE.fullmatch(block):
            yield block

    for line in text.split("\n"):
        above = lines[-1] if lines else ""
        if fence:
            lines.append(line)
            if line.strip().startswith(fence) and not line.strip().strip(fence[0]):
                fence = ""
        elif _UNDERLINE.fullmatch(line) and above[:1].strip() and len(above.rstrip()) <= len(line):
            lines.pop()
            yield from finished()
            if line[0] not in underlines:
                underlines.append(line[0])
            yield _Heading(underlines.index(line[0]) + 1, above.strip()[:_HEADING_CHARS])
        elif heading := _HASH_HEADING.match(line):
            yield from finished()
            yield _Heading(len(heading[1]), heading[2].strip()[:_HEADING_CHARS])
        else:
            if line[:1].strip() and not above.strip():
                yield from finished()
            if opening := _FENCE.match(line):
                fence = opening[1]
            lines.append(line)
    yield from finished()


def _pieces(block: str) -> Iterator[str]:
    """Yield the block whole, or cut between lines if it is too long. Each piece of code gets its own fence."""
    opening = _FENCE.match(block.partition("\n")[0])
    is_prose = not (opening or re.search(r"^([ \t]|>>>|\||```|~~~)", block, re.MULTILINE))
    if len(block) <= (PASSAGE_CHARS if is_prose else BLOCK_CHARS):
        yield block
        return
    head = tail = ""
    if opening:
        first, _, block = block.partition("\n")
        head, tail = f"{first}\n", f"\n{opening[1]}"
        block = block.removesuffix(tail)
    piece = ""
    for line in block.split("\n"):
        for part in [line] if len(line) <= PASSAGE_CHARS else textwrap.wrap(line, PASSAGE_CHARS):
            if piece and len(piece) + len(part) > PASSAGE_CHARS:
                yield head + piece.rstrip() + tail
                piece = ""
            piece += f"{part}\n"
    yield head + piece.rstrip() + tail
