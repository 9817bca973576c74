"""Keeps what a notebook would show of a cell at its end, as text and images, within the session's limits."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from langcode._support.terminal import Terminal
from langcode.jupyter._limits import Limits
from langcode.jupyter._output.charts import Chart, Table
from langcode.jupyter._output.events import ImageString

_UPDATABLE_DISPLAYS = 1000
"""Only this many of the latest displays can be updated in place."""
_DISPLAYS_WITH_DATA = 100
"""Charts and tables are kept for only this many of the latest displays."""

DisplayData = Sequence[Chart | Table]


@dataclass(eq=False, slots=True)
class _TextBlock:
    text: str
    size: int
    """The length that was counted for the block when it was added. An update may change `text` later."""


class VisibleOutput:
    """The visible output of one cell, from which the result's `text`, `images`, `charts` and `tables` come.

    Text is kept in two parts: a head with the first output, and a tail with the latest. What falls between them
    is only counted, so a cell that prints without end uses bounded memory.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.clear()

    def clear(self) -> None:
        self._terminal = Terminal(self._add_text)
        self._head: list[_TextBlock] = []
        self._tail: deque[_TextBlock] = deque()
        self._head_chars = self._tail_chars = self._omitted_chars = self._image_bytes = 0
        self._at_line_start = True
        self._updatable: deque[tuple[str, _TextBlock]] = deque(maxlen=_UPDATABLE_DISPLAYS)
        self._images: dict[_TextBlock, ImageString] = {}
        self._data: dict[_TextBlock, DisplayData] = {}
        self.truncated = False

    @property
    def images(self) -> list[ImageString]:
        return list(self._images.values())

    @property
    def data(self) -> DisplayData:
        """The charts and tables of the displays that are visible."""
        return [each for data in self._data.values() for each in data]

    def write(self, text: str) -> None:
        """Add printed text, which may overwrite earlier text as it would in a terminal."""
        self._terminal.write(text)

    def show(
        self,
        text: str,
        image: ImageString | None = None,
        display_id: str | None = None,
        data: DisplayData = (),
    ) -> None:
        """Add a display, a traceback or a note, on lines of its own."""
        self._terminal.finish()
        if not self._at_line_start:
            self._add_text("\n")
        if display_id is None and image is None and not data:
            self._add_text(_as_lines(text))
            return
        block = _TextBlock("", 0)
        self._set_content(block, text, image, data)
        block.size = max(1, len(block.text))
        self._add(block)
        if display_id is not None:
            self._updatable.append((display_id, block))

    def update(self, text: str, image: ImageString | None, display_id: str, data: DisplayData) -> None:
        """Replace the displays that have this id. If an earlier cell made the display, add it here as a new one."""
        blocks = [block for name, block in self._updatable if name == display_id]
        for block in blocks:
            self._set_content(block, text, image, data)
        if not blocks:
            self.show(text, image, display_id, data)

    def _set_content(
        self, block: _TextBlock, text: str, image: ImageString | None, data: DisplayData
    ) -> None:
        """Fill a block. If a limit is then exceeded, drop the oldest images or the oldest charts and tables."""
        if data or block in self._data:
            self._data[block] = data
            if len(self._data) > _DISPLAYS_WITH_DATA:
                del self._data[next(iter(self._data))]
                self.truncated = True
        self.truncated |= len(text) > self._limits.text_chars
        block.text = _as_lines(_cut_middle(text, "", 0, self._limits.text_chars))
        if block in self._images:
            self._image_bytes -= len(self._images[block].content)
        if image is None:
            self._images.pop(block, None)
            return
        self._images[block] = image
        self._image_bytes += len(image.content)
        while self._image_bytes > self._limits.output_bytes:
            oldest = next(iter(self._images))
            self._image_bytes -= len(self._images.pop(oldest).content)
            oldest.text, self.truncated = "[image left out]\n", True

    def _add_text(self, text: str) -> None:
        if text:
            self._at_line_start = text.endswith("\n")
            self._add(_TextBlock(text, len(text)))

    def _add(self, block: _TextBlock) -> None:
        """Add a block to the head if that has room, and otherwise to the tail.

        Each part holds up to the whole limit, which is more than `text` will take from it. So `text` can cut at
        the exact character, even after updates have made some blocks shorter.
        """
        limit = self._limits.text_chars
        if self._head_chars < limit:
            self._head.append(block)
            self._head_chars += block.size
            return
        self._tail.append(block)
        self._tail_chars += block.size
        while self._tail_chars - self._tail[0].size >= limit:
            dropped = self._tail.popleft()
            self._tail_chars -= dropped.size
            self._omitted_chars += len(dropped.text)

    def text(self) -> str:
        """Return the visible text. If it is too long, a note replaces its middle."""
        self._terminal.finish()
        head, tail = ("".join(block.text for block in blocks) for blocks in (self._head, self._tail))
        head, tail = (head, tail.removesuffix("\n")) if tail else (head.removesuffix("\n"), "")
        self.truncated |= len(head) + self._omitted_chars + len(tail) > self._limits.text_chars
        return _cut_middle(head, tail, self._omitted_chars, self._limits.text_chars)


def _as_lines(text: str) -> str:
    return text if not text or text.endswith("\n") else text + "\n"


def _cut_middle(head: str, tail: str, omitted: int, limit: int) -> str:
    """Join `head` and `tail` into at most `limit` characters, with a note of how many are left out between them.

    `omitted` is the number of characters between the two that were dropped earlier.
    """
    total = len(head) + omitted + len(tail)
    if not omitted:
        head = tail = head + tail
        if total <= limit:
            return head
    half = (limit - len(_omission_note(total))) // 2
    head, tail = head[:half], tail[-half:]
    return head + _omission_note(total - len(head) - len(tail)) + tail


def _omission_note(count: int) -> str:
    return f"\n[... {count:,} characters left out ...]\n"
