"""A cell's output as a notebook would finally show it, kept as text and images within the limits."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from langcode._support.terminal import Terminal
from langcode.jupyter._limits import Limits
from langcode.jupyter._output.charts import Chart, Table
from langcode.jupyter._output.events import ImageString

_UPDATABLE_DISPLAYS = 1000
_DISPLAYS_WITH_DATA = 100
"""The charts and tables of only the last so many are kept."""

Data = Sequence[Chart | Table]


@dataclass(eq=False, slots=True)
class _TextBlock:
    text: str
    size: int
    """What it counted for when it was added. An update may change its text."""


class Page:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.clear()

    def clear(self) -> None:
        self._terminal = Terminal(self._commit)
        self._head: list[_TextBlock] = []
        self._tail: deque[_TextBlock] = deque()
        self._head_chars = self._tail_chars = self._omitted = self._image_bytes = 0
        self._at_line_start = True
        self._updatable: deque[tuple[str, _TextBlock]] = deque(maxlen=_UPDATABLE_DISPLAYS)
        self._images: dict[_TextBlock, ImageString] = {}
        self._data: dict[_TextBlock, Data] = {}
        self.truncated = False

    @property
    def images(self) -> list[ImageString]:
        return list(self._images.values())

    @property
    def data(self) -> Data:
        return [each for data in self._data.values() for each in data]

    def write(self, text: str) -> None:
        self._terminal.write(text)

    def show(
        self, text: str, image: ImageString | None = None, display_id: str | None = None, data: Data = ()
    ) -> None:
        """Add something that takes whole lines."""
        self._terminal.finish()
        if not self._at_line_start:
            self._commit("\n")
        if display_id is None and image is None and not data:
            self._commit(_as_lines(text))
            return
        block = _TextBlock("", 0)
        self._fill(block, text, image, data)
        block.size = max(1, len(block.text))
        self._add(block)
        if display_id is not None:
            self._updatable.append((display_id, block))

    def update(self, text: str, image: ImageString | None, display_id: str, data: Data) -> None:
        """An update to an earlier cell's display is shown in this one."""
        blocks = [block for name, block in self._updatable if name == display_id]
        for block in blocks:
            self._fill(block, text, image, data)
        if not blocks:
            self.show(text, image, display_id, data)

    def _fill(self, block: _TextBlock, text: str, image: ImageString | None, data: Data) -> None:
        if data or block in self._data:
            self._data[block] = data
            if len(self._data) > _DISPLAYS_WITH_DATA:
                del self._data[next(iter(self._data))]
                self.truncated = True
        self.truncated |= len(text) > self._limits.text_chars
        block.text = _as_lines(_cut(text, "", 0, self._limits.text_chars))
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

    def _commit(self, text: str) -> None:
        if text:
            self._at_line_start = text.endswith("\n")
            self._add(_TextBlock(text, len(text)))

    def _add(self, block: _TextBlock) -> None:
        """The head and the tail each hold more than the final cut needs, so that it can be made exactly."""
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
            self._omitted += len(dropped.text)

    def text(self) -> str:
        self._terminal.finish()
        head, tail = ("".join(block.text for block in blocks) for blocks in (self._head, self._tail))
        head, tail = (head, tail.removesuffix("\n")) if tail else (head.removesuffix("\n"), "")
        self.truncated |= len(head) + self._omitted + len(tail) > self._limits.text_chars
        return _cut(head, tail, self._omitted, self._limits.text_chars)


def _as_lines(text: str) -> str:
    return text if not text or text.endswith("\n") else text + "\n"


def _cut(head: str, tail: str, omitted: int, limit: int) -> str:
    """At most `limit` characters of `head`, then `omitted` unknown ones, then `tail`."""
    total = len(head) + omitted + len(tail)
    if not omitted:
        head = tail = head + tail
        if total <= limit:
            return head
    half = (limit - len(_gap(total))) // 2
    head, tail = head[:half], tail[-half:]
    return head + _gap(total - len(head) - len(tail)) + tail


def _gap(count: int) -> str:
    return f"\n[... {count:,} characters left out ...]\n"
