"""The interface that SQLite and DuckDB databases share. `sqlite.py` and `duckdb.py` implement it."""

from __future__ import annotations

import abc
import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..transfer.wire import Refusal, explain
from . import alchemy

MAX_BYTES = 2 << 30
"""The limit for one dump, which has to be built in memory."""
CLOSED = "its connection was closed"
NOT_PUT_BACK = "it could not be put back"


class SchemaItem(NamedTuple):
    """A table, a view, an index or the like. Only a table has a number of `rows`, and a `digest` of them."""

    definition: str
    rows: int | None = None
    digest: str = ""


class Database(abc.ABC):
    """One database, together with the databases attached to it and the temporary tables of its connections.

    Attributes:
        kind: "sqlite" or "duckdb".
        path: The real path of its file, or None if it is in memory.
        handles: The connections, engines and sessions through which it was found.
    """

    kind: str

    def __init__(self, path: str | None, handles: list[Any]) -> None:
        self.path, self.handles = path, handles

    def connections(self) -> list[Any]:
        """Return the open sqlite3 or DuckDB connections. Those of an engine come and go, and it may have none."""
        return [each for each in alchemy.connections_of(self.handles) if self.is_usable(each)]

    def is_open(self) -> bool:
        """Whether none of the handles is closed. SQLAlchemy's always count as open, since they can connect again."""
        return all(alchemy.is_alchemy(type(each)) or self.is_usable(each) for each in self.handles)

    def version(self) -> str | None:
        """Return a token that stays equal only while the content does, or None if there is no way to tell."""
        try:
            token = self._version() if self.is_open() else None
            return token and f"{token} {alchemy.open_transactions(self.handles)}"
        except Exception:
            return None

    def dump(self, *, files: bool = True) -> bytes:
        """Return the content as bytes, or raise `Refusal`. Without `files`, only what is in memory or temporary."""
        with refusing("it could not be read"):
            if not self.is_open():
                raise Refusal(CLOSED)
            dumped = {
                "format": 1,
                "content": self._dump(files),
                "sessions": alchemy.open_transactions(self.handles),
            }
        return pickle.dumps(dumped, 4)

    def put_back(self, dump: bytes, *, shared: bool = False) -> str | None:
        """Restore the content from a dump, through the live connections. Nothing is written if nothing differs.

        A transaction that began after the dump is rolled back. One that was open at the dump is open again
        afterwards.

        Args:
            dump: A dump of this database, or of the one whose description this one was made from.
            shared: Whether a process outside the cells may have written a SQLite file. If so, and another
                connection has committed since the dump, the file is left as it is.

        Returns:
            None if everything that the kernel's connections did has been undone. Otherwise the reason why not.
        """
        dumped = pickle.loads(dump)
        try:
            with refusing(NOT_PUT_BACK):
                if not self.is_open():
                    return CLOSED
                unflushed = alchemy.discard_new_work(self.handles, dumped["sessions"])
                return self._put_back(dumped["content"], shared) or unflushed
        except Refusal as refusal:
            return str(refusal)

    def close(self) -> None:
        """Close every connection, which rolls back uncommitted work and releases the files."""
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
        """Whether a sqlite3 or DuckDB connection is open, and may be used from this thread."""

    @abc.abstractmethod
    def paths(self) -> list[str]:
        """Return the real paths of the database's file and of the attached files."""

    @abc.abstractmethod
    def is_large(self) -> bool:
        """Whether `contents` would take more than a second or two. May raise `Refusal`."""

    @abc.abstractmethod
    def contents(self) -> dict[str, SchemaItem]:
        """Return each table, view and so on by a label such as "table `t`". May raise `Refusal`.

        Uncommitted rows are included.
        """

    @abc.abstractmethod
    def _version(self) -> str | None: ...

    @abc.abstractmethod
    def _dump(self, files: bool) -> Any: ...

    @abc.abstractmethod
    def _put_back(self, dumped: Any, shared: bool) -> str | None: ...


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn any error in the block into a `Refusal` of the form "what (the error)"."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{what} ({' '.join(explain(error).split())[:300]})") from None


def paired(connections: list[Any], states: dict[int, Any]) -> list[tuple[Any, Any]]:
    """Pair each connection with the state that a dump has under its id, or with None.

    If no id matches, as in a new kernel, connections and states are paired in order.
    """
    if not states.keys() & set(map(id, connections)):
        states = dict(zip(map(id, connections), states.values()))
    return [(connection, states.get(id(connection))) for connection in connections]


def quoted(*names: str) -> str:
    """Quote a dotted SQL name, given its parts."""
    return ".".join('"{}"'.format(name.replace('"', '""')) for name in names)


def literal(text: str) -> str:
    """Quote a string for SQL, for statements that take no parameters."""
    return "'{}'".format(text.replace("'", "''"))


def check_size(size: int) -> None:
    """Raise `Refusal` if a database of this many bytes is too large to dump."""
    if size > MAX_BYTES:
        raise Refusal(f"its database takes over {MAX_BYTES >> 30} GiB")
