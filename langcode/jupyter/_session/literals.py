"""Writes a value that was given with `set` as Python source, so that an export can have it too."""

from __future__ import annotations

import math
import re
from typing import Any

from langcode._kernel.inspecting.secrets import NAME

MAX_CHARS = 20_000
_MAX_ITEMS = 2_000
_MAX_DEPTH = 20
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@")


def as_assignment(name: str, value: Any) -> str:
    """Return a line such as `rows = [1, 2]`, or "" unless the value is small, plain data with no sign of a secret."""
    room = _MAX_ITEMS
    mutables: set[int] = set()

    def is_plain(item: Any, depth: int) -> bool:
        nonlocal room
        kind = type(item)
        if kind in (str, bytes):
            return len(item) <= MAX_CHARS
        if kind is int:
            return bool(item.bit_length() < 2_000)
        if kind is float:
            return math.isfinite(item)
        if kind not in (list, tuple, set, dict):
            return item is None or kind is bool
        room -= len(item)
        # A literal would make two lists of one list that the value holds twice.
        if room < 0 or depth > _MAX_DEPTH or id(item) in mutables:
            return False
        if kind is not tuple:
            mutables.add(id(item))
        if kind is dict and any(isinstance(key, str) and NAME.search(key) for key in item):
            return False
        return all(is_plain(each, depth + 1) for each in ([*item, *item.values()] if kind is dict else item))

    if NAME.search(name) or not is_plain(value, 0):
        return ""
    line = f"{name} = {value!r}"
    return "" if len(line) > MAX_CHARS or _URL_WITH_PASSWORD.search(line) else line
