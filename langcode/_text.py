"""Making text from a model, a kernel or a tool fit where it is going."""

import re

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
