"""A saved state's file. A kernel that can open it spares its bytes the trip through the host."""

from __future__ import annotations

import os
from typing import Any, BinaryIO


def describe(file: BinaryIO) -> dict[str, Any]:
    """On the host: how a kernel finds this open file, and tells it from another at the same path."""
    status = os.fstat(file.fileno())
    return {"path": os.path.abspath(file.name), "identity": [status.st_dev, status.st_ino]}


def open_at(description: dict[str, Any] | None, mode: str, offset: int) -> Any:
    """In the kernel: the described file without a buffer, or None if it is out of reach, as in a sandbox."""
    if description is None:
        return None
    try:
        status = os.stat(description["path"])
        if [status.st_dev, status.st_ino] != description["identity"]:
            return None
        file = open(description["path"], mode, buffering=0)  # noqa: SIM115
    except OSError:
        return None
    file.seek(offset)
    return file
