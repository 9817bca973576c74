"""A record of what led to a session's state: its cells with their output, and whatever else changed its variables.

`to_notebook` writes from it. Agents read it to export an answer, and to learn which of their cells were undone.
"""

from __future__ import annotations

import json
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, Literal, Self

from langcode.jupyter._output.buffer import EVENT_BYTES, EventBuffer, size_of
from langcode.jupyter._output.events import ExecutionEvent, ExecutionResult, Status
from langcode.jupyter._output.failures import Position, failure_position, split_at_failure
from langcode.jupyter._output.notebook import Notebook

MAX_BYTES = 256 << 20
"""The limit for a session and its forks together. Past it, cells are only counted."""
MAX_CELL_BYTES = 16 << 20
_IN_MEMORY_BYTES = 64 << 10

Place = tuple[int, int]
"""A record's offset and size."""


@dataclass(frozen=True)
class TranscriptEntry:
    """One thing that happened to a session's variables.

    Attributes:
        kind: One of these:

            - "cell": `code` ran as a cell. `names` has the exposed functions that it called.
            - "expression": The same, for `code` that was given to `evaluate`.
            - "set": The variable in `names` was set. `code` does the same, or is empty if no literal can.
            - "restart", "load": The variables were lost, or a saved state was loaded.
            - "missing": Entries were left out for lack of room.
            - "gap": Something happened that no code can do again, and `text` says what. If there are `names`, it
              matters only to code that has one of those words.
            - "warning": An agent found that the variables in `names` hold damaged data, and `text` says how.
        status: How the code ended.
        exited: Whether `sys.exit` ended it.
        position: Where it was when it failed or was interrupted, if that is known.
        had_stdin: Whether it was given text as its standard input.
        id: Tells it from every other entry, once it is in a transcript.
    """

    kind: Literal["cell", "expression", "set", "restart", "load", "missing", "gap", "warning"]
    code: str = ""
    text: str = ""
    names: tuple[str, ...] = ()
    status: Status = "ok"
    exited: bool = False
    position: Position | None = None
    had_stdin: bool = False
    id: str = ""

    @classmethod
    def of_cell(
        cls, code: str, result: ExecutionResult, called: tuple[str, ...] = (), *, had_stdin: bool = False
    ) -> Self:
        position = failure_position(result.events) if result.error else None
        exited = result.exit_code is not None
        return cls("cell", code, "", called, result.status, exited, position, had_stdin)

    def parts(self) -> tuple[str, str]:
        """Return the code that ran to its end, and the code that may have run only in part."""
        if self.status == "ok" and not self.exited:
            return self.code, ""
        return split_at_failure(self.code, self.position)


RESEEDED = TranscriptEntry(
    "gap", text="The random generators were given a new seed on the way.", names=("random", "manual_seed")
)


class Spool:
    """An append-only store of records. The first few stay in memory, and the rest go to a temporary file."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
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
    """A list of entries, stored in the spool as a chain from the last one back to the first.

    It is immutable, and adding an entry gives a new transcript. So a checkpoint just keeps the one from its time.
    A cell's output is stored just after its entry, so that entries can be read without it.
    """

    spool: Spool
    last: Place | None = None
    left_out: int = 0
    """How many entries after `last` were left out for lack of room."""
    others: int = 0
    """How many times other clients have had the kernel in between, as far as that is known."""

    def after_others(self) -> Transcript:
        """Return the transcript with a gap, for what other clients have run."""
        gap = TranscriptEntry(
            "gap", text="Other clients used the kernel here, and what they ran is not known."
        )
        return replace(self.with_entry(gap), others=self.others + 1)

    def with_entry(self, entry: TranscriptEntry, events: Sequence[ExecutionEvent] = ()) -> Transcript:
        kept = EventBuffer(MAX_CELL_BYTES)
        for event in events:
            kept.append(event, EVENT_BYTES + (size_of(event.data) if event.data else len(event.content)))
        output = json.dumps([vars(event) | {"time": None} for event in iter(kept.pop, None)]).encode()
        record = json.dumps([self.last, self.left_out, len(output), vars(entry)]).encode()
        try:
            return replace(self, last=(self.spool.append(record + output)[0], len(record)), left_out=0)
        except OSError:  # A full disk must not fail the cell.
            return replace(self, left_out=self.left_out + 1)

    def _newest_first(self) -> Iterator[tuple[TranscriptEntry, Place | None]]:
        """Yield each entry, with the place of its output."""
        place, left_out = self.last, self.left_out
        while True:
            if left_out:
                count = "One cell is" if left_out == 1 else f"{left_out:,} cells are"
                text = f"{count} missing here: there was no room in the session's transcript."
                yield TranscriptEntry("missing", text=text), None
            if place is None:
                return
            offset, size = place
            place, left_out, output_size, fields = json.loads(self.spool.read(offset, size))
            fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
            yield (
                TranscriptEntry(**fields | {"id": f"{self.spool.id}-{offset}"}),
                (offset + size, output_size),
            )

    def live_entries(self, known: tuple[TranscriptEntry, ...]) -> tuple[TranscriptEntry, ...]:
        """Return the entries since the kernel was last empty, oldest first.

        `known` is what an earlier call returned, on any transcript. Only entries that it lacks are read.
        """
        new: list[TranscriptEntry] = []
        positions = {entry.id: at for at, entry in enumerate(known) if entry.id}
        for entry, _ in self._newest_first():
            if entry.id in positions:
                return (*known[: positions[entry.id] + 1], *reversed(new))
            if entry.kind == "restart":
                break
            new.append(entry)
        return tuple(reversed(new))

    def to_notebook(self, kernelspec: Mapping[str, str]) -> dict[str, Any]:
        notebook, has_cells = Notebook(kernelspec), False
        for entry, output in reversed(list(self._newest_first())):
            if entry.kind == "cell" and output is not None:
                events = [ExecutionEvent(**event) for event in json.loads(self.spool.read(*output))]
                notebook.add_cell(entry.code, events, entry.status, exited=entry.exited)
                has_cells = True
            elif entry.kind == "restart" and has_cells:
                notebook.add_restart(entry.text)
            elif entry.kind == "missing" or (entry.kind == "load" and has_cells):
                notebook.add_text(entry.text)
        return notebook.to_dict()
