"""Sets and gets the kernel's variables, a chunk at a time. `jupyter/_workspace/values.py` is the host's side."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from ..introspection import get_shell, listed_variables
from . import codec, unpacking
from .wire import Refusal, chunks

# The unfinished values, by the id of their transfer. Two sessions may be attached to one kernel.
_arriving: dict[str, bytearray] = {}
_leaving: dict[str, Iterator[tuple[bytes, bool]]] = {}


def put(transfer: str, name: str, form: str, offset: int, more: bool, chunk: bytes) -> None:
    """Receive a chunk of a value. Unless `more` chunks follow, unpack the value and assign it to `name`."""
    if not offset:
        _arriving[transfer] = bytearray()
    _arriving[transfer] += chunk
    if not more:
        get_shell().push({name: unpacking.unpack(_arriving.pop(transfer), form)})


def take(transfer: str, name: str, arrow: bool, offset: int) -> tuple[bool, bytes]:
    """Return whether more chunks follow, and the next chunk of a variable. `arrow` says that the host has pyarrow."""
    if not offset:
        variables = get_shell().user_ns
        if name not in variables:
            close = difflib.get_close_matches(name, listed_variables(variables), 1)
            raise Refusal("there is no such variable" + (f". The closest is {close[0]!r}" if close else ""))
        _leaving[transfer] = chunks(codec.encode(variables[name], arrow=arrow))
    chunk, more = next(_leaving[transfer])
    if not more:
        del _leaving[transfer]
    return more, chunk


def abandon(transfer: str) -> None:
    """Free the chunks of a transfer that will not be finished."""
    _arriving.pop(transfer, None)
    _leaving.pop(transfer, None)
