"""What the code for each library needs of `displays.py`."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable
from typing import Any, Protocol

_FILE_BYTES = 1 << 20
_TYPES = {b"\x89PNG": "image/png", b"\xff\xd8\xff\xe0": "image/jpeg"}


class Outlet(Protocol):
    def publish(self, data: dict[str, Any], facts: dict[str, Any]) -> None: ...

    def after_saving(self, owner: Any, method: str, show: Callable[[Any, str], None]) -> None: ...


def read_picture(path: str) -> dict[str, Any] | None:
    """A small PNG or JPEG file as a display's data, which spares drawing it again."""
    if not os.path.isfile(path) or os.path.getsize(path) > _FILE_BYTES:
        return None
    with open(path, "rb") as file:
        content = file.read()
    is_whole = content.endswith((b"IEND\xaeB`\x82", b"\xff\xd9"))  # An open file may not be flushed yet.
    kind = _TYPES.get(content[:4]) if is_whole else None
    return None if kind is None else {kind: base64.b64encode(content).decode()}
