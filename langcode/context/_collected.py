"""What a load has gathered so far, and the limits that end it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from langcode.errors import DocsError, MissingExtraError

PAGE_BYTES = 64 * 2**20


@dataclass
class Collected:
    """The text of each page that was read, and the reason for each that was not, by name."""

    max_pages: int
    max_bytes: int
    on_progress: Callable[[int, int], None]
    """Called with the number of pages done, and the number known."""
    pages: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    _known: int = 0
    _done: int = 0
    _bytes: int = 0

    def reserve_pages(self, source: str, count: int) -> int:
        """How many of `count` further pages of `source` may be read. A cut is listed as a failure."""
        room = 0 if self._bytes > self.max_bytes else min(count, self.max_pages - self._known)
        self._known += room
        if room < count:
            over = self._bytes > self.max_bytes
            limit = f"max_bytes={self.max_bytes}" if over else f"max_pages={self.max_pages}"
            self.failures[source] = f"Not read to its end: the load reached {limit}."
        return room

    def count_bytes(self, size: int, page_size: int) -> None:
        """Count `size` more bytes of a page that has come to `page_size`, or refuse them."""
        if page_size > PAGE_BYTES:
            raise DocsError(f"The page is larger than the limit of {PAGE_BYTES >> 20} MiB.")
        self._bytes += size
        if self._bytes > self.max_bytes:
            raise DocsError(f"Not read: the load reached max_bytes={self.max_bytes}.")

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Whatever goes wrong with one page, in a parser or in a user's extractor, fails that page alone."""
        try:
            yield
        except MissingExtraError:
            raise
        except UnicodeDecodeError as error:
            self.failures[name] = f"This is not {error.encoding.upper()} text."
        except DocsError as error:
            self.failures[name] = str(error)
        except (Exception, SystemExit) as error:
            self.failures[name] = f"{type(error).__name__}: {error}"
        self._done += 1
        self.on_progress(self._done, self._known)

    def add(self, name: str, text: str) -> None:
        if text.strip():
            self.pages[name] = text.strip("\n").rstrip()
