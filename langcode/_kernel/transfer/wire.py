"""The limits, the error and the cutting into chunks that the host and the kernel share for every transfer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

CHUNK_BYTES = 4 << 20
"""Even in base64, a chunk stays under the 10 MiB at which a stock Jupyter server drops the connection."""
MAX_VALUE_BYTES = 2 << 30
MAX_CALLS = 32
"""How many calls of exposed functions one cell can have running at once. Further calls wait in the kernel."""
CALL_TAG = "langcode-call:"
"""Starts the prompt of an input request that is really a call of an exposed function."""


class Refusal(Exception):
    """A value or a file cannot be sent or copied. The message says why, to follow a colon in the user's error."""


class Verbatim(str):
    """Text whose `repr` has no quotes. It shows a default or an annotation of the host's in a proxy's signature."""

    __repr__ = str.__str__


def chunks(parts: Iterable[Any]) -> Iterator[tuple[bytes, bool]]:
    """Regroup buffers into chunks of `CHUNK_BYTES`. Yields at least one chunk, each with whether more follow."""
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
    """Return an exception as a phrase for an error message. A `Refusal` is such a phrase already."""
    return str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}".rstrip(".")
