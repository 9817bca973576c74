"""What SQLite and DuckDB databases have in common. `sqlite.py` and `duckdb.py` fill in the rest."""

from __future__ import annotations

import abc
import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..transfer.wire import Refusal, explain
from . import alchemy

MAX_BYTES = 2 << 30
"""Of one dump, which is built in memory."""
CLOSED = "its connection was closed"
NOT_PUT_BACK = "it could not be put back"


class Item(NamedTuple):
    """A table, a view, an index or the like. Only a table has `rows`, and a `digest` of them."""

    definition: str
    rows: int | None = None
    digest: str = ""


class Database(abc.ABC):
    """One database, with what is attached to it and its connections' temporary tables.

    Attributes:
        kind: "sqlite" or "duckdb".
        path: The real path of its file, or None if it is in memory.
        handles: The connections, engines and sessions through which it was found.
    """

    kind: str

    def __init__(self, path: str | None, handles: list[Any]) -> None:
        self.path, self.handles = path, handles

    def connections(self) -> list[Any]:
        """The library's own open connections. An engine has other ones from time to time, or none."""
        return [each for each in alchemy.connections_of(self.handles) if self.is_usable(each)]

    def is_open(self) -> bool:
        """False once one of the connections has been closed. An engine can always connect again."""
        return all(alchemy.is_alchemy(type(each)) or self.is_usable(each) for each in self.handles)

    def version(self) -> str | None:
        """A token that is the same later only if the content is, or None if that cannot be told."""
        try:
            token = self._version() if self.is_open() else None
            return token and f"{token} {alchemy.note(self.handles)}"
        except Exception:
            return None

    def dump(self, *, files: bool = True) -> bytes:
        """All the content. Without `files`, only what is in memory or temporary. Raises `Refusal`."""
        with refusing("it could not be read"):
            if not self.is_open():
                raise Refusal(CLOSED)
            dumped = {"format": 1, "content": self._dump(files), "sessions": alchemy.note(self.handles)}
        return pickle.dumps(dumped, 4)

    def put_back(self, dump: bytes, *, shared: bool = False) -> str | None:
        """Make the content what it was, through the live connections. Nothing is written if it still is.

        A transaction that was begun since the dump is rolled back. One that was open at the dump is open again.

        Args:
            dump: From this database, or from the one that it was reconnected from.
            shared: Whether a process outside the cells may have written a SQLite file. If another connection has
                committed since the dump, the content is then left as it is.

        Returns:
            None if nothing remains of what the kernel's connections did. Otherwise the reason.
        """
        dumped = pickle.loads(dump)
        try:
            with refusing(NOT_PUT_BACK):
                if not self.is_open():
                    return CLOSED
                unflushed = alchemy.rewind(self.handles, dumped["sessions"])
                return self._put_back(dumped["content"], shared) or unflushed
        except Refusal as refusal:
            return str(refusal)

    def close(self) -> None:
        """Close every connection, which rolls back what is not committed and lets go of the files."""
        connections = self.connections()
        for handle in self.handles:
            with contextlib.suppress(Exception):
                alchemy.close(handle)
        for connection in connections:
            with contextlib.suppress(Exception):
                connection.close()

    @staticmethod
    @abc.abstractmethod
    def is_usable(connection: Any) -> bool:
        """Whether one of the library's connections is open, and may be used from this thread."""

    @abc.abstractmethod
    def paths(self) -> list[str]:
        """The real paths of its file and of those that are attached."""

    @abc.abstractmethod
    def is_large(self) -> bool:
        """Whether `contents` would take more than a second or two. Raises `Refusal`."""

    @abc.abstractmethod
    def contents(self) -> dict[str, Item]:
        """What it holds, uncommitted rows included, by a label such as "table `t`". Raises `Refusal`."""

    @abc.abstractmethod
    def _version(self) -> str | None: ...

    @abc.abstractmethod
    def _dump(self, files: bool) -> Any: ...

    @abc.abstractmethod
    def _put_back(self, dumped: Any, shared: bool) -> str | None: ...


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn a library's error into a `Refusal`."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{what} ({' '.join(explain(error).split())[:300]})") from None


def paired(connections: list[Any], notes: dict[int, Any]) -> list[tuple[Any, Any]]:
    """Each connection with what a dump noted under its id, or with None. In a new kernel they pair in order."""
    if not notes.keys() & set(map(id, connections)):
        notes = dict(zip(map(id, connections), notes.values()))
    return [(connection, notes.get(id(connection))) for connection in connections]


def quoted(*names: str) -> str:
    """A name for SQL, from its parts."""
    return ".".join('"{}"'.format(name.replace('"', '""')) for name in names)


def literal(text: str) -> str:
    """A string for SQL, where a statement takes no parameters."""
    return "'{}'".format(text.replace("'", "''"))


def check_size(size: int) -> None:
    """Refuse a database of more bytes than a dump may have."""
    if size > MAX_BYTES:
        raise Refusal(f"its database takes over {MAX_BYTES >> 30} GiB")
