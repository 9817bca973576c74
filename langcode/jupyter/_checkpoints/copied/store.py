"""Where the host keeps the pieces of copies: each one once, under its digest, for as long as a copy uses it."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

from langcode._kernel.transfer.wire import Refusal

_SETUP = """
PRAGMA page_size = 65536;
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = MEMORY;
PRAGMA secure_delete = OFF;
CREATE TABLE pieces (digest TEXT PRIMARY KEY, content BLOB);
"""


class PieceStore:
    """A temporary SQLite database, whose file the system removes however the host ends. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._users: Counter[str] = Counter()
        self._is_closed = False

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._is_closed:
                raise Refusal("its session is closed")
            try:
                if self._database is None:
                    self._database = sqlite3.connect("", check_same_thread=False)
                    self._database.executescript(_SETUP)
                with self._database:
                    yield self._database
            except sqlite3.Error as error:
                raise Refusal(f"the host's temporary folder cannot hold them ({error})") from error

    @property
    def size(self) -> int:
        """The bytes that it takes on disk."""
        with self._opened() as database:
            return int(database.execute("SELECT * FROM pragma_page_count").fetchone()[0]) * 65536

    def use_all(self) -> set[str]:
        """Count one more user of every piece, and return their digests."""
        with self._lock:
            self._users.update(digests := set(self._users))
        return digests

    def add(self, pieces: dict[str, memoryview]) -> None:
        """Store pieces, and count one user of each."""
        with self._opened() as database:
            database.executemany("INSERT OR IGNORE INTO pieces VALUES (?, ?)", pieces.items())
            database.commit()
            self._users.update(pieces.keys())

    def read(self, digest: str) -> bytes:
        """The content of a piece."""
        with self._opened() as database:
            content: bytes = database.execute(
                "SELECT content FROM pieces WHERE digest = ?", [digest]
            ).fetchone()[0]
        return content

    def release(self, digests: Iterable[str], kept: Iterable[str] = ()) -> None:
        """Count one user more of each of `kept` and one less of each of `digests`, and delete what has none left."""
        with contextlib.suppress(Refusal), self._opened() as database:
            self._users.update(kept)
            for digest in digests:
                self._users[digest] -= 1
                if not self._users[digest]:
                    del self._users[digest]
                    database.execute("DELETE FROM pieces WHERE digest = ?", [digest])

    def close(self) -> None:
        """Delete everything."""
        with self._lock:
            self._is_closed = True
            if self._database is not None:
                self._database.close()
