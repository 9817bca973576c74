"""Checkpoints by copy."""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import anyio

from langcode._kernel.transfer.wire import chunks
from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.loops import call_user
from langcode.errors import CheckpointError, EvaluationError, NoAnswerError, WorkspaceError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._checkpoints.copied import transfer as _transfer
from langcode.jupyter._checkpoints.copied.manifest import Manifest
from langcode.jupyter._checkpoints.copied.store import PieceStore
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._workspace.transfer import KernelAccess, Transfer, failing_to


@contextlib.contextmanager
def _failing_to(action: str) -> Iterator[None]:
    try:
        with failing_to(action):
            yield
    except WorkspaceError as error:
        raise CheckpointError(str(error)) from error
    except (EvaluationError, NoAnswerError) as error:
        raise CheckpointError(f"Cannot {action}. {error}") from error


@dataclass(frozen=True)
class OpenFiles:
    """The real paths of files that the kernel keeps open for writing through a restore, and looks after itself.

    Attributes:
        plain: Their bytes may be put back in place, since the restore then moves each file's position back.
        databases: Their bytes must be left alone, since the restore puts them back through their connections.
    """

    plain: tuple[str, ...] = ()
    databases: tuple[str, ...] = ()


class Copy:
    """The variables of a kernel at one moment. It outlives the kernel.

    Attributes:
        uncopied: The names whose values could not be copied, with the reasons.
    """

    def __init__(
        self, store: PieceStore, name: str, manifest: Manifest, digests: set[str], of: KernelAccess
    ) -> None:
        self._store, self._manifest, self._digests = store, manifest, digests
        self._session = weakref.ref(of)
        self.name, self.uncopied = name, manifest.uncopied
        self.is_closed = False

    async def let_go(self, session: KernelAccess) -> OpenFiles:
        """The first step of a restore, which comes before the files go back.

        The kernel flushes its files, ends the processes that it has started since the copy, and closes the
        files and databases that it has opened since. `restore` must follow, as variables may be gone until then.

        Raises:
            CheckpointError: The copy is closed, or someone else has run a cell in the kernel since it was taken.
                Nothing has been touched.
        """
        self._check_is_open()
        kernel = await session.ready()
        with _failing_to("restore the checkpoint"):
            answer = await session.call(
                Call(
                    kernel_side.copying.letting_go.let_go,
                    copy=self.name,
                    root=kernel.folder,
                    lineage=self._manifest.lineage,
                    is_attached=not kernel.is_ours,
                )
            )
            return OpenFiles(tuple(map(str, answer["plain"])), tuple(map(str, answer["databases"])))

    async def restore(self, session: KernelAccess, shared: Collection[str] = ()) -> RestoreReport:
        """Make the variables of the session's kernel what they were, and remove all others.

        In the kernel that the copy was taken from, uncopied values stay in place. Exposed functions must be
        defined first, since variables may refer to them.

        Args:
            session: A session whose turn the caller has, and in which `let_go` has just been called.
            shared: The real paths of databases that a process outside the cells may have written.

        Raises:
            CheckpointError: As from `let_go`, or the kernel could not take the copy.
        """
        self._check_is_open()
        with _failing_to("restore the variables"):
            purpose: Literal["restore", "fork"] = "restore" if session is self._session() else "fork"
            return await _transfer.put(session, self._manifest, self._deliver, purpose, self.name, shared)

    def _check_is_open(self) -> None:
        if self.is_closed:
            raise CheckpointError("This checkpoint is closed.")

    async def _deliver(self, transfer: Transfer, needed: list[int]) -> None:
        records = [self._manifest.records[index] for index in needed]
        pieces = (self._store.read(digest) for record in records for digest in record.digests)
        await _transfer.send(transfer, (chunk for chunk, _ in chunks(pieces)))

    async def close(self) -> None:
        """Free the space that no other copy shares. It needs no turn of the session."""
        if not self.is_closed:
            self.is_closed = True
            with anyio.CancelScope(shield=True):
                await call_user(self._store.release, self._digests)


class Copies:
    """The copies of one session and its forks. What they have in common is stored once."""

    def __init__(self) -> None:
        self.store = PieceStore()
        self._latest: set[str] = set()
        """The pieces of the latest copy stay after it is closed, since the next one will need most of them."""
        self._holding: weakref.WeakKeyDictionary[Kernel, list[Copy]] = weakref.WeakKeyDictionary()

    async def take(self, session: KernelAccess, *, hold: bool = True, files: bool = False) -> Copy:
        """Copy the variables of the session's kernel.

        The kernel flushes its open files. So mark the files after this, or a restore would take away what
        earlier cells had written to a buffer.

        Args:
            session: A session whose turn the caller has.
            hold: Whether the kernel keeps uncopied values alive for a restore. A copy that is only for after
                a crash should not: a file that a cell lets go of would stay open.
            files: Whether the checkpoint covers files, and so the content of open databases in files.

        Raises:
            CheckpointError: No copy could be made. The kernel and earlier copies are as they were.
        """
        name, used = uuid.uuid4().hex, await call_user(self.store.use_all)

        def keep(batch: _transfer.Batch) -> None:
            pieces, rest = {}, memoryview(batch.chunk)
            for digest, size in batch.pieces:
                pieces[digest], rest = rest[:size], rest[size:]
            self.store.add({digest: piece for digest, piece in pieces.items() if digest not in used})
            used.update(pieces)

        kept: list[str] = []  # Each once for the copy, and once as the latest.
        unneeded: set[str] = set()
        try:
            with _failing_to("copy the variables"):
                await self.release_values(session)
                manifest = await _transfer.take(
                    session, keep, known=list(used), copy=name if hold else None, files=files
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
        """Let the kernel drop what it holds for closed copies. Call it before a cell: it is mostly free."""
        holding = self._holding.get(await session.ready(), [])
        if closed := [copy for copy in holding if copy.is_closed]:
            holding[:] = [copy for copy in holding if not copy.is_closed]
            with _failing_to("release a checkpoint"):
                await session.call(
                    Call(kernel_side.copying.taking.release, copies=[copy.name for copy in closed])
                )

    async def close(self) -> None:
        """Delete every copy."""
        with anyio.CancelScope(shield=True):
            await call_user(self.store.close)
