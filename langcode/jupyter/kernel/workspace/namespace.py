"""Setting and getting the kernel's variables, a chunk at a time."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterator
from typing import Any

from . import codec, summaries, unpacking
from .wire import Refusal, chunks

# By transfer, since two sessions may be attached to one kernel.
_arriving: dict[str, bytearray] = {}
_leaving: dict[str, Iterator[tuple[bytes, bool]]] = {}


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython()


def put(transfer: str, name: str, form: str, offset: int, more: bool, chunk: bytes) -> None:
    if not offset:
        _arriving[transfer] = bytearray()
    _arriving[transfer] += chunk
    if not more:
        _shell().push({name: unpacking.unpack(_arriving.pop(transfer), form)})


def take(transfer: str, name: str, arrow: bool, offset: int) -> tuple[bool, bytes]:
    if not offset:
        variables = _shell().user_ns
        if name not in variables:
            close = difflib.get_close_matches(name, [each for each, _ in summaries.visible()], 1)
            raise Refusal("there is no such variable" + (f". The closest is {close[0]!r}" if close else ""))
        _leaving[transfer] = chunks(codec.encode(variables[name], arrow=arrow))
    chunk, more = next(_leaving[transfer])
    if not more:
        del _leaving[transfer]
    return more, chunk


def abandon(transfer: str) -> None:
    _arriving.pop(transfer, None)
    _leaving.pop(transfer, None)
