"""The cells that made a session's state, spooled to disk for `to_notebook`."""

from __future__ import annotations

import json
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from langcode.jupyter.output._buffer import EVENT_BYTES, EventBuffer, size_of
from langcode.jupyter.output._events import ExecutionEvent
from langcode.jupyter.output.notebook import Outputs

MAX_BYTES = 256 << 20
"""For a session with its forks. Later cells are counted, not kept."""
MAX_CELL_BYTES = 16 << 20
_IN_MEMORY_BYTES = 64 << 10


class Spool:
    """An append-only file of records, each of which points at the one before it."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self.close = weakref.finalize(self, self.file.close)
        self.size = 0


@dataclass(frozen=True)
class Transcript:
    """A place in the spool. It is a value, so checkpoints and forks simply keep the one that they had."""

    spool: Spool
    last: int | None = None
    left_out: int = 0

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
        spool, offset = self.spool, self.spool.size
        if offset < MAX_BYTES and not self.left_out:
            try:
                spool.file.seek(offset)
                spool.size += spool.file.write(f"{self.last}\n{json.dumps(record)}\n".encode())
                spool.file.flush()  # A fork of the host would write what it inherited of the buffer.
                return Transcript(spool, offset)
            except OSError:  # A full disk must not fail the cell.
                pass
        return Transcript(spool, self.last, self.left_out + 1)

    def _records(self) -> Iterator[dict[str, Any]]:
        offset = self.last
        while offset is not None:
            self.spool.file.seek(offset)
            previous = self.spool.file.readline().strip()
            yield json.loads(self.spool.file.readline())
            offset = int(previous) if previous.isdigit() else None

    def to_notebook(self, kernelspec: dict[str, str]) -> dict[str, Any]:
        records = list(self._records())[::-1]
        if self.left_out:
            records.append(
                {"note": f"{self.left_out:,} later cells did not fit in the session's transcript."}
            )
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
