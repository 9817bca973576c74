"""Takes and restores the checkpoints that are copies, and stores their bytes on the host."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import anyio

from langcode._kernel.transfer.wire import Refusal, chunks
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import call_user
from langcode.errors import CheckpointError, EvaluationError, NoAnswerError, WorkspaceError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._checkpoints.copied import exchange
from langcode.jupyter._checkpoints.copied.exchange import Manifest
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._workspace.transfer import KernelAccess, Transfer, failing_to

_SETUP = """
PRAGMA page_size = 65536;
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = MEMORY;
PRAGMA secure_delete = OFF;
CREATE TABLE pieces (digest TEXT PRIMARY KEY, content BLOB);
"""


@contextlib.contextmanager
def _failing_to(action: str) -> Iterator[None]:
    """Turn a failure in the block into a `CheckpointError` that starts "Cannot {action}"."""
    try:
        with failing_to(action):
            yield
    except WorkspaceError as error:
        raise CheckpointError(str(error)) from error
    except (EvaluationError, NoAnswerError) as error:
        raise CheckpointError(f"Cannot {action}. {error}") from error


@dataclass(frozen=True)
class OpenFiles:
    """The real paths of the files that the kernel keeps open for writing during a restore.

    Attributes:
        plain: Ordinary files. The caller may restore their bytes in place, and the kernel then restores each file
            object's position.
        databases: Database files. The caller must leave their bytes alone, since the kernel restores their
            content through its connections.
    """

    plain: tuple[str, ...] = ()
    databases: tuple[str, ...] = ()


class Copy:
    """A kernel's variables at one moment, stored on the host. It can be restored after the kernel has died.

    Attributes:
        name: Identifies the copy to the kernel, which may be holding values for it.
        uncopied: The variables whose values could not be copied, with the reasons.
        records: The descriptions of its pickles. Equal digests show that two copies have the same values.
        is_at_rest: Whether no thread or task was running in the background when it was taken.
    """

    def __init__(
        self, store: PieceStore, name: str, manifest: Manifest, digests: set[str], session: KernelAccess
    ) -> None:
        self._store, self._manifest, self._digests = store, manifest, digests
        self._session = weakref.ref(session)
        self.name, self.uncopied = name, manifest.uncopied
        self.records, self.is_at_rest = manifest.records, manifest.is_at_rest
        self.is_closed = False

    async def prepare_restore(self, session: KernelAccess) -> OpenFiles:
        """Do the first step of a restore, which must come before the files are restored.

        The kernel flushes its files, kills the processes that it has started since the copy, and closes the files
        and databases that it has opened since. It may delete variables to do so, so `restore` must follow.

        Raises:
            CheckpointError: If the copy is closed, or another client has run a cell in the kernel since the copy
                was taken. Nothing has been touched.
        """
        self._check_is_open()
        kernel = await session.ready()
        with _failing_to("restore the checkpoint"):
            answer = await session.call(
                KernelCall(
                    kernel_side.copying.preparing.prepare_restore,
                    copy=self.name,
                    root=kernel.folder,
                    lineage=self._manifest.lineage,
                    is_attached=not kernel.is_ours,
                )
            )
            return OpenFiles(tuple(map(str, answer["plain"])), tuple(map(str, answer["databases"])))

    async def restore(self, session: KernelAccess, shared: Collection[str] = ()) -> RestoreReport:
        """Give the session's kernel the variables of the copy, and delete all its other variables.

        In the kernel that the copy was taken from, uncopied variables get their original objects back. Define the
        exposed functions first, since variables may refer to them.

        Args:
            session: The session to restore in. The caller must have its turn, and have just called `prepare_restore`.
            shared: The real paths of databases that a process outside the cells may have written.

        Raises:
            CheckpointError: As for `prepare_restore`, or if the copy could not be transferred to the kernel.
        """
        self._check_is_open()
        with _failing_to("restore the variables"):
            purpose: Literal["restore", "fork"] = "restore" if session is self._session() else "fork"
            return await exchange.put(session, self._manifest, self._deliver, purpose, self.name, shared)

    def piece_sizes(self) -> dict[str, int]:
        """Return the bytes that each of the copy's pieces takes in the store, by its digest."""
        return self._store.sizes_of(self._digests)

    def _check_is_open(self) -> None:
        if self.is_closed:
            raise CheckpointError("This checkpoint is closed.")

    async def _deliver(self, transfer: Transfer, needed: list[int]) -> None:
        records = [self._manifest.records[index] for index in needed]
        pieces = (self._store.read(digest) for record in records for digest in record.digests)
        await exchange.send(transfer, (chunk for chunk, _ in chunks(pieces)))

    async def close(self) -> None:
        """Delete the pieces that no other copy uses. The caller does not need the session's turn."""
        if not self.is_closed:
            self.is_closed = True
            with anyio.CancelScope(shield=True):
                await call_user(self._store.release, self._digests)


class Copies:
    """Takes the copies of one session and of its forks. A piece that several copies have is stored once."""

    def __init__(self) -> None:
        self.store = PieceStore()
        self._latest: set[str] = set()
        """The latest copy's pieces. They are kept even after it is closed, as the next copy will need most of them."""
        self._holding: weakref.WeakKeyDictionary[Kernel, list[Copy]] = weakref.WeakKeyDictionary()
        """For each kernel, the copies for which it holds values."""

    async def take(self, session: KernelAccess, *, hold: bool = True, files: bool = False) -> Copy:
        """Copy the variables of the session's kernel.

        The kernel flushes its open files. So mark the journal after this call. Otherwise a restore would remove
        what earlier cells had written to a file's buffer.

        Args:
            session: The session to copy. The caller must have its turn.
            hold: Whether the kernel keeps the uncopied values alive for a restore. Pass False for a copy that is
                only for recovery after a crash, or a file that a cell drops would stay open.
            files: Whether the checkpoint covers files, and so includes the content of open database files.

        Raises:
            CheckpointError: If no copy could be made. The kernel and the earlier copies are unchanged.
        """
        name, used = uuid.uuid4().hex, await call_user(self.store.use_all)

        def store_batch(batch: exchange.Batch) -> None:
            pieces, rest = {}, memoryview(batch.chunk)
            for digest, size in batch.pieces:
                pieces[digest], rest = rest[:size], rest[size:]
            self.store.add({digest: piece for digest, piece in pieces.items() if digest not in used})
            used.update(pieces)

        # On success this lists each piece twice: the copy is one user, and `_latest` is another.
        kept: list[str] = []
        unneeded: set[str] = set()
        try:
            with _failing_to("copy the variables"):
                manifest = await exchange.take(
                    session,
                    store_batch,
                    known=list(used),
                    copy=name if hold else None,
                    files=files,
                    released=await self._pop_closed(session),
                )
                digests = {digest for record in manifest.records for digest in record.digests}
                if not digests <= used:
                    raise ValueError("The manifest lists pieces that never arrived.")
                copy = Copy(self.store, name, manifest, digests, session)
                if hold:
                    self._holding.setdefault(await session.ready(), []).append(copy)
                kept, unneeded, self._latest = [*digests, *digests], self._latest, digests
                return copy
        finally:
            with anyio.CancelScope(shield=True):
                await call_user(self.store.release, [*used, *unneeded], kept)

    async def release_values(self, session: KernelAccess) -> None:
        """Have the kernel drop what it holds for closed copies. If there are none, the kernel is not called."""
        if closed := await self._pop_closed(session):
            with _failing_to("release a checkpoint"):
                await session.call(KernelCall(kernel_side.copying.taking.release, copies=closed))

    async def _pop_closed(self, session: KernelAccess) -> list[str]:
        """Return the names of the closed copies that the kernel has yet to be told of."""
        holding = self._holding.get(await session.ready(), [])
        closed = {copy for copy in holding if copy.is_closed}
        holding[:] = [copy for copy in holding if copy not in closed]
        return [copy.name for copy in closed]

    async def close(self) -> None:
        """Delete every copy."""
        with anyio.CancelScope(shield=True):
            await call_user(self.store.close)


class PieceStore:
    """Stores each piece once, under its digest, and deletes it when its count of users falls to zero.

    The pieces are in a temporary SQLite database, whose file the system removes even if the host is killed. Any
    thread may use the store.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._users: Counter[str] = Counter()
        self._sizes: dict[str, int] = {}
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
                raise Refusal(f"the host's temporary folder cannot hold the copy ({error})") from error

    @property
    def size(self) -> int:
        """The number of bytes that the store takes on disk."""
        with self._opened() as database:
            return int(database.execute("SELECT * FROM pragma_page_count").fetchone()[0]) * 65536

    def sizes_of(self, digests: Iterable[str]) -> dict[str, int]:
        """Return the length of each of these pieces. One that has been deleted has the length 0."""
        return {digest: self._sizes.get(digest, 0) for digest in digests}

    def use_all(self) -> set[str]:
        """Add a user to every piece, so that none is deleted while a copy is taken. Returns their digests."""
        with self._lock:
            self._users.update(digests := set(self._users))
        return digests

    def add(self, pieces: dict[str, memoryview]) -> None:
        """Store pieces by their digests, and add a user to each."""
        with self._opened() as database:
            database.executemany("INSERT OR IGNORE INTO pieces VALUES (?, ?)", pieces.items())
            database.commit()
            self._users.update(pieces.keys())
            self._sizes.update({digest: len(piece) for digest, piece in pieces.items()})

    def read(self, digest: str) -> bytes:
        """Return the bytes of a piece."""
        with self._opened() as database:
            content: bytes = database.execute(
                "SELECT content FROM pieces WHERE digest = ?", [digest]
            ).fetchone()[0]
        return content

    def release(self, digests: Iterable[str], kept: Iterable[str] = ()) -> None:
        """Add a user to each piece in `kept`, remove one from each in `digests`, and delete unused pieces."""
        with contextlib.suppress(Refusal), self._opened() as database:
            self._users.update(kept)
            for digest in digests:
                self._users[digest] -= 1
                if not self._users[digest]:
                    del self._users[digest], self._sizes[digest]
                    database.execute("DELETE FROM pieces WHERE digest = ?", [digest])
            # Later pieces fill the gaps. Closing a gap means moving pieces, so that waits until much is free.
            free, total = database.execute(
                "SELECT * FROM pragma_freelist_count, pragma_page_count"
            ).fetchone()
            if free > total / 2:
                database.executescript("PRAGMA incremental_vacuum")

    def close(self) -> None:
        """Delete everything."""
        with self._lock:
            self._is_closed = True
            if self._database is not None:
                self._database.close()
