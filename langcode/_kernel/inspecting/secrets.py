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
_RECOGNISED = 12
"""How many of a secret's first characters give it away, where a display has cut it short."""
_SHORTEST = 6
"""Shorter values, such as "true", are settings, and masking them would garble other text."""


def values() -> list[str]:
    """The values of the environment variables whose names suggest a secret, and the passwords in URLs."""
    found: list[str] = []
    for name, value in os.environ.items():
        found += [value] if NAME.search(name) or _SHORT_NAME.search(name) else _URL_PASSWORD.findall(value)
    return [value for value in found if len(value) >= _SHORTEST and not _is_path(value)]


def _is_path(value: str) -> bool:
    """As in GOOGLE_APPLICATION_CREDENTIALS, which only says where a secret is."""
    return os.path.isabs(value) and os.path.exists(value)


def mask(text: str, secrets: Iterable[str] | None = None) -> str:
    """Replace each secret, also as `repr` writes it or cut short. The default is this process's own secrets."""
    for secret in sorted(values() if secrets is None else secrets, key=len, reverse=True):
        text = text.replace(secret, MASK).replace(repr(secret)[1:-1], MASK)
        first, *rests = text.split(secret[:_RECOGNISED])
        tails = (rest[len(os.path.commonprefix([rest, secret[_RECOGNISED:]])) :] for rest in rests)  # noqa: RUF071
        text = MASK.join([first, *tails])
    return text
