"""A record of the cells that led to a session's state, with their output, for `to_notebook`."""

from __future__ import annotations

import json
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from langcode.jupyter._output.buffer import EVENT_BYTES, EventBuffer, size_of
from langcode.jupyter._output.events import ExecutionEvent, Outputs

MAX_BYTES = 256 << 20
"""The limit for a session and its forks together. Past it, cells are only counted."""
MAX_CELL_BYTES = 16 << 20
_IN_MEMORY_BYTES = 64 << 10

Place = tuple[int, int]
"""A record's offset and size."""


class Spool:
    """An append-only store of records. The first few stay in memory, and the rest go to a temporary file."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._file: IO[bytes] | None = None
        self._file_bytes = 0
        self.close: Callable[[], object] = self._head.clear

    def append(self, data: bytes) -> Place:
        """Raises `OSError` if there is no room. Earlier records are then unharmed."""
        if self._file is None and len(self._head) + len(data) <= _IN_MEMORY_BYTES:
            self._head += data
            return len(self._head) - len(data), len(data)
        if self._file_bytes >= MAX_BYTES:
            raise OSError("The transcript is full.")
        if self._file is None:
            # Unbuffered, so that no bytes are left to be written later, after a failed write or in a fork of the
            # host.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self.close = weakref.finalize(self, self._file.close)
        self._file.seek(self._file_bytes)
        if self._file.write(data) != len(data):
            raise OSError("The disk is full.")
        self._file_bytes += len(data)
        return _IN_MEMORY_BYTES + self._file_bytes - len(data), len(data)

    def read(self, offset: int, size: int) -> bytes:
        if self._file is None or offset < _IN_MEMORY_BYTES:
            return bytes(self._head[offset : offset + size])
        self._file.seek(offset - _IN_MEMORY_BYTES)
        return self._file.read(size)


@dataclass(frozen=True)
class Transcript:
    """A list of cells, stored in the spool as a chain from the last cell back to the first.

    It is immutable, and adding a cell gives a new transcript. So a checkpoint just keeps the one from its time.
    """

    spool: Spool
    last: Place | None = None
    left_out: int = 0
    """How many cells after `last` were left out for lack of room."""

    def with_cell(self, code: str, events: list[ExecutionEvent]) -> Transcript:
        kept = EventBuffer(MAX_CELL_BYTES)
        for event in events:
            kept.append(event, EVENT_BYTES + (size_of(event.data) if event.data else len(event.content)))
        return self._with(
            {"code": code, "events": [vars(event) | {"time": None} for event in iter(kept.pop, None)]}
        )

    def with_note(self, text: str) -> Transcript:
        return self._with({"note": text}) if self.last is not None else self

    def _with(self, record: dict[str, Any]) -> Transcript:
        try:
            return Transcript(
                self.spool, self.spool.append(json.dumps([self.last, self.left_out, record]).encode())
            )
        except OSError:  # A full disk must not fail the cell.
            return Transcript(self.spool, self.last, self.left_out + 1)

    def _newest_first(self) -> Iterator[dict[str, Any]]:
        place, left_out = self.last, self.left_out
        while True:
            if left_out:
                count = "One cell is" if left_out == 1 else f"{left_out:,} cells are"
                yield {"note": f"{count} missing here: there was no room in the session's transcript."}
            if place is None:
                return
            place, left_out, record = json.loads(self.spool.read(*place))
            yield record

    def to_notebook(self, kernelspec: dict[str, str]) -> dict[str, Any]:
        records = list(self._newest_first())[::-1]
        cells: list[dict[str, Any]] = []
        outputs, count = Outputs(), 0
        for number, record in enumerate(records):
            cell: dict[str, Any] = {"id": f"cell-{number}", "metadata": {}}
            if "note" in record:
                cells.append(cell | {"cell_type": "markdown", "source": record["note"]})
                continue
            count += 1
            shown = outputs.of_cell((ExecutionEvent(**event) for event in record["events"]), count)
            cells.append(
                cell
                | {"cell_type": "code", "source": record["code"], "execution_count": count, "outputs": shown}
            )
        return {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernelspec}, "cells": cells}
