"""How code and output are put into a message."""

import re

CODE_CHARS = 16_000
OUTPUT_CHARS = 4_000


def fence(source: str) -> str:
    """Return the source as a Markdown block, whose fence is longer than any run of backticks inside."""
    ticks = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", source))])
    return f"{ticks}python\n{source.strip()}\n{ticks}"


def paragraphs(*parts: str) -> str:
    """Join the parts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, parts))
