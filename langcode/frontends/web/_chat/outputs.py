"""A cell's output as a page should show it, in a list of plain dicts.

Neither protocol can append to a tool's output, so each update replaces the last. To keep the cost of that in
proportion to the output, the updates of a long output hold only its end.
"""

from __future__ import annotations

import dataclasses
import json
from collections import deque
from typing import Any

from langcode._support.terminal import Terminal
from langcode._support.text import clip
from langcode.jupyter import ExecutionEvent
from langcode.jupyter.display import image_of, inert

Record = dict[str, Any]

MAX_TEXT = 100_000
"""How many characters are kept of one stretch of printed text, counted from its end."""
MAX_SIZE, MAX_OUTPUTS = 16 << 20, 500
"""Past either limit, a cell's earliest outputs are dropped."""
_CONTEXT = 2_000
"""How much of the earlier output an update may repeat for free."""
_REPEATS = 8
"""Updates hold the whole output until they have, on average, repeated it this often."""
_OVERHEAD = 50
"""The size of an output that has no content."""


def display_of(event: ExecutionEvent) -> Record:
    """Return a display in the forms that are safe to show. This is slow for large HTML."""
    forms = inert(event.data or {"text/plain": event.content})
    shown: Record = {"type": "display", "text": clip(forms["text/plain"], MAX_TEXT)}
    if image := image_of(event.content_format, event.content):
        shown["image"] = image.data_url
    if html := forms.get("text/html"):
        shown["html"] = html
    if table := event.table:
        shown["table"] = dataclasses.asdict(table)
    if charts := event.charts:
        shown["charts"] = [dataclasses.asdict(chart) for chart in charts]
    return shown


@dataclasses.dataclass(eq=False)
class _Shown:
    """One output. `unsent` is how much of its `size` is new since the last update."""

    fields: Record
    size: int = _OVERHEAD
    unsent: int = _OVERHEAD
    display_id: str | None = None


class CellOutputs:
    """The outputs of one cell. Progress bars, `clear_output` and updates to displays are applied.

    Attributes:
        is_truncated: Whether earlier output was dropped, to stay within the limits.
    """

    def __init__(self) -> None:
        self.is_truncated = False
        self._outputs: deque[_Shown] = deque()
        self._size = self._allowance = 0
        self._clear_is_due = False
        self._printing: _Shown | None = None
        """The last output, if it is text that `_terminal` may add to."""
        self._printed: list[str] = []
        self._terminal = Terminal(self._printed.append)

    def write(self, stream: str, text: str) -> None:
        if self._clear_is_due or self._printing is None or self._printing.fields["stream"] != stream:
            self.show({"type": "text", "stream": stream, "text": ""})
            self._printing = self._outputs[-1]
        self._terminal.write(text)
        self._printing.unsent += len(text)

    def show(self, fields: Record, display_id: str | None = None, *, is_update: bool = False) -> None:
        size = _OVERHEAD + len(json.dumps(fields))
        earlier = [each for each in self._outputs if each.display_id == display_id] if display_id else []
        for each in earlier:
            self._size += size - each.size
            each.fields, each.size, each.unsent = fields, size, size
        if not (is_update and earlier):
            if self._clear_is_due:
                self.clear(wait=False)
            self._end_text()
            self._outputs.append(_Shown(fields, size, size, display_id))
            self._size += size
        while len(self._outputs) > MAX_OUTPUTS or (self._size > MAX_SIZE and len(self._outputs) > 1):
            self._size -= self._outputs.popleft().size
            self.is_truncated = True

    def clear(self, *, wait: bool) -> None:
        self._clear_is_due = wait
        if not wait:
            self._end_text()
            self._outputs.clear()
            self._size = self._allowance = 0
            self.is_truncated = False

    def whole(self) -> list[Record]:
        self._read_terminal()
        return [each.fields for each in self._outputs]

    def update(self) -> tuple[list[Record], bool]:
        """Return the outputs for the next update, and whether earlier ones are left out. New output never is."""
        whole = self.whole()
        if self._allowance >= 0:
            self._allowance += _CONTEXT + _REPEATS * sum(each.unsent for each in self._outputs) - self._size
        outputs = whole if self._allowance >= 0 else self._latest()
        for each in self._outputs:
            each.unsent = 0
        return outputs, self.is_truncated or outputs != whole

    def _latest(self) -> list[Record]:
        latest, room = [], _CONTEXT
        for each in reversed(self._outputs):
            old = max(0, each.size - each.unsent)
            if each.fields["type"] == "text" and (room or each.unsent):
                latest.append(each.fields | {"text": _last_lines(each.fields["text"], room + each.unsent)})
            elif each.unsent or old <= room:
                latest.append(each.fields)
            room = max(0, room - old)
        return latest[::-1]

    def _read_terminal(self) -> None:
        if (shown := self._printing) is None:
            return
        self._printed[:] = ["".join(self._printed)[-MAX_TEXT - 1 :]]
        text = self._printed[0] + self._terminal.screen
        self.is_truncated |= len(text) > MAX_TEXT
        shown.fields = shown.fields | {"text": _last_lines(text, MAX_TEXT)}
        size = _OVERHEAD + len(shown.fields["text"])
        self._size, shown.size = self._size + size - shown.size, size

    def _end_text(self) -> None:
        self._read_terminal()
        self._terminal.finish()
        self._printed.clear()
        self._printing = None


def _last_lines(text: str, limit: int) -> str:
    """Return at most `limit` characters from the end of a text, from the start of a line if there is one."""
    if len(text) <= limit:
        return text
    start = text.find("\n", -limit - 1, -1) + 1
    return text[start or -limit :]
