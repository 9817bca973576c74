"""What both sides agree on, below the level of values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

CHUNK_BYTES = 4 << 20
"""In base64, this stays under the 10 MiB at which a stock Jupyter server drops the connection."""
MAX_VALUE_BYTES = 2 << 30
MAX_CALLS = 32
"""How many calls of exposed functions one cell can have running at once. Further calls wait in the kernel."""
CALL_TAG = "langcode-call:"
"""Starts the prompt of an input request that is really a call of an exposed function."""


class Refusal(Exception):
    """Something cannot cross. The message says why, for the user."""


class Verbatim(str):
    """Stands for a default or an annotation in a signature."""

    __repr__ = str.__str__


def chunks(parts: Iterable[Any]) -> Iterator[tuple[bytes, bool]]:
    """Buffers of bytes, cut and joined into chunks, each with whether more follow. There is at least one."""
    pending: list[memoryview] = []
    room = CHUNK_BYTES
    for part in parts:
        view = memoryview(part)
        while len(view) > room:
            yield b"".join([*pending, view[:room]]), True
            pending, view, room = [], view[room:], CHUNK_BYTES
        pending.append(view)
        room -= len(view)
    yield b"".join(pending), False


def check_size(size: int) -> None:
    if size > MAX_VALUE_BYTES:
        raise Refusal(f"it takes more than {MAX_VALUE_BYTES / 2**30:g} GiB. Pass it in a file")


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}".rstrip(".")
