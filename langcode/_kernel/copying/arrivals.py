"""The bytes of one record as they arrive from the host, and the values that they give."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Generator, Iterator
from importlib import import_module
from typing import Any

from ..transfer.wire import Refusal
from . import rebuilding
from .pickling import MAX_SECONDS, could_not_rebuild
from .salvaging import salvage
from .watchdog import Overdue, watchdog

_HUGE_BYTES = 4 << 20

Record = dict[str, Any]


class Arrival:
    """The bytes of one record. Each buffer is filled in the memory that its array will use."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.stream: deque[bytes] = deque()
        self.buffers: list[Any] = []

    def fill(self, chunk: memoryview) -> Generator[None, memoryview, memoryview]:
        """Is sent further chunks until it is whole, and returns what is left of the last one."""
        for index, size in enumerate(self.record["sizes"]):
            if index:
                self.buffers.append(_allocate(size))
            filled = 0
            while filled < size:
                chunk = chunk or (yield)
                taken, chunk = chunk[: size - filled], chunk[size - filled :]
                if index:
                    memoryview(self.buffers[-1])[filled : filled + len(taken)] = taken
                else:
                    self.stream.append(bytes(taken))
                filled += len(taken)
        return chunk

    def load(self, context: rebuilding.Context, *, as_cell: bool = False) -> Any:
        """Raises `Refusal` if the values cannot be rebuilt."""
        with _rebuilding(), watchdog.limit(MAX_SECONDS):
            return rebuilding.load(self.stream, self.buffers, context, as_cell=as_cell)

    def salvage(self, context: rebuilding.Context) -> tuple[dict[str, Any], dict[str, str]]:
        """The variables that can be rebuilt, and the reasons for the others. The bytes are not used up."""
        with _rebuilding():
            return salvage(
                self.record["names"], list(self.stream), [memoryview(each) for each in self.buffers], context
            )


@contextlib.contextmanager
def _rebuilding() -> Iterator[None]:
    try:
        yield
    except Overdue:
        raise TooSlow(f"rebuilding it takes more than {MAX_SECONDS} s") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise Refusal(could_not_rebuild(error)) from None


class TooSlow(Refusal):
    """A second try would take as long."""


def _allocate(size: int) -> Any:
    if size >= _HUGE_BYTES:
        with contextlib.suppress(ImportError):  # NumPy asks for huge pages, which fill several times faster.
            return import_module("numpy").empty(size, "u1")
    return bytearray(size)
