"""Preparing text from a model, a kernel or a tool for a terminal, a message or a Python name."""

import keyword
import re
import unicodedata
from collections.abc import Iterable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_LABEL = 200


def printable(text: str) -> str:
    """Remove the control characters that a terminal would obey."""
    return _CONTROLS.sub("", text)


def clip(text: str, limit: int) -> str:
    """Shorten text to at most `limit` characters, and show that it was cut.

    A label of up to 200 characters ends with an ellipsis. Longer text keeps its head and its tail, where a
    traceback is, around a line that counts what is missing.
    """
    if len(text) <= limit:
        return text
    if limit <= _LONGEST_LABEL:
        return f"{text[: limit - 1]}…"
    gap = "\n[{:,} characters left out]\n"
    half = (limit - len(gap.format(len(text)))) // 2
    return text[:half] + gap.format(len(text) - 2 * half) + text[-half:]


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """A distinct Python identifier for each name. A name that is one already keeps it."""

    def cleaned(name: str) -> str:
        letters = unicodedata.normalize("NFKC", name)  # As Python does with the names in a cell.
        text = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in letters)
        text = re.sub(r"^__+", "_", text if text.isidentifier() else f"_{text}")
        return f"{text}_" if keyword.iskeyword(text) else text

    given = {name: cleaned(name) for name in names}
    taken = {name for name, text in given.items() if name == text}
    for name, text in given.items():
        if name != text:
            number = 1
            while given[name] in taken:
                number += 1
                given[name] = f"{text}_{number}"
            taken.add(given[name])
    return given


CODE_CHARS = 16_000
"""The most of a program that goes into a message to a model."""
OUTPUT_CHARS = 4_000
"""The most of a program's output that does."""


def fence(source: str) -> str:
    """Return the source as a Markdown block, whose fence is longer than any run of backticks inside."""
    ticks = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", source))])
    return f"{ticks}python\n{source.strip()}\n{ticks}"


def paragraphs(*parts: str) -> str:
    """Join the parts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, parts))


def as_written(html: str) -> str:
    """Wrap HTML for a notebook, which would otherwise typeset whatever lies between two dollar signs as a formula."""
    return f'<div class="mathjax_ignore tex2jax_ignore">{html}</div>'
