"""Text from a model or a tool, on its way to a terminal."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return _CONTROLS.sub("", text)
