"""The environment's secrets, which must not reach a model. The host imports this too."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

NAME = re.compile(r"[a-z]_?key$|token$|secret|passw|credential|auth(?!or)|authoriz|headers", re.I)
"""Matches the name of a variable that is likely to hold a secret."""
MASK = "<secret>"

_SHORT_NAME = re.compile(r"(^|_)(key|token|pass|pat)(_|$)|_pwd$", re.I)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_SHORTEST = 6
"""Shorter values, such as "true", are settings, and masking them would garble other text."""


def values() -> list[str]:
    """The values of the environment variables whose names suggest a secret, and the passwords in URLs."""
    found: list[str] = []
    for name, value in os.environ.items():
        found += [value] if NAME.search(name) or _SHORT_NAME.search(name) else _URL_PASSWORD.findall(value)
    return [value for value in found if len(value) >= _SHORTEST]


def mask(text: str, secrets: Iterable[str] | None = None) -> str:
    """Replace each secret, also as `repr` writes it. The default is this process's own secrets."""
    for secret in sorted(values() if secrets is None else secrets, key=len, reverse=True):
        text = text.replace(secret, MASK).replace(repr(secret)[1:-1], MASK)
    return text
