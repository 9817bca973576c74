"""Finding and masking the secrets in the environment, which must not reach a model. The host imports this too."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

NAME = re.compile(r"[a-z]_?key$|token$|secret|passw|credential|auth(?!or)|authoriz|headers", re.I)
"""Matches the name of a variable that is likely to hold a secret."""
MASK = "<secret>"

_SHORT_NAME = re.compile(r"(^|_)(key|token|pass|pat)(_|$)|_pwd$", re.I)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_PREFIX_CHARS = 12
"""A secret that some display has cut short is still masked if this many of its first characters are there."""
_SHORTEST = 6
"""Shorter values, such as "true", are settings, and masking them would garble other text."""


def values() -> list[str]:
    """Return the values of environment variables whose names suggest a secret, and any passwords in URLs there."""
    found: list[str] = []
    for name, value in os.environ.items():
        found += [value] if NAME.search(name) or _SHORT_NAME.search(name) else _URL_PASSWORD.findall(value)
    return [value for value in found if len(value) >= _SHORTEST and not _is_path(value)]


def _is_path(value: str) -> bool:
    """Whether the value is an existing path. GOOGLE_APPLICATION_CREDENTIALS, for one, only says where a secret is."""
    return os.path.isabs(value) and os.path.exists(value)


def mask(text: str, secrets: Iterable[str] | None = None) -> str:
    """Replace each secret in the text with `MASK`, even if `repr` has escaped it or its end is cut off.

    By default, the secrets are those in this process's environment.
    """
    for secret in sorted(values() if secrets is None else secrets, key=len, reverse=True):
        text = text.replace(secret, MASK).replace(repr(secret)[1:-1], MASK)
        first, *rests = text.split(secret[:_PREFIX_CHARS])
        tails = (rest[len(os.path.commonprefix([rest, secret[_PREFIX_CHARS:]])) :] for rest in rests)  # noqa: RUF071
        text = MASK.join([first, *tails])
    return text
