"""Moves a copy out of a kernel (`take`) and into one (`put`), for both checkpoints and saved states.

The other ends are `_kernel/copying/taking.py`, which describes the manifest, and `_kernel/copying/restoring.py`.
A manifest comes from a kernel or a file, and neither is trusted, so its shape is checked here.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

import anyio

from langcode._kernel.transfer.wire import Refusal
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import call_user, core
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._workspace.transfer import KernelAccess, Transfer, transferring

if TYPE_CHECKING:
    from langcode._kernel.copying.restoring import RestoreProgress
    from langcode._kernel.copying.taking import HostFile

MAX_COPY_BYTES = 64 << 30


@dataclass(frozen=True, slots=True)
class Record:
    """A manifest's description of one pickle.

    Attributes:
        names: The variables in the pickle. There are none for the state of the process, or for a database's dump.
        sizes: The length of the pickle, and then of each of its large buffers.
        has_code: Whether the pickle has bytecode, which only the same version of Python can run.
        digests: The digests of its pieces, in order. A saved state has none.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    has_code: bool
    digests: tuple[str, ...]

    @classmethod
    def from_json(cls, data: Any) -> Record:
        """Read a record. Raises `TypeError`, `ValueError` or `LookupError` if the data has the wrong shape."""
        sizes = tuple(map(int, data["sizes"]))
        if min(sizes) < 0:
            raise ValueError(f"A record has a negative size: {min(sizes)}.")
        digests = tuple(map(str, data["digests"]))
        return cls(tuple(map(str, data["names"])), sizes, bool(data["has_code"]), digests)

    def to_json(self) -> dict[str, Any]:
        """The reverse of `from_json`."""
        return {name: getattr(self, name) for name in ("names", "sizes", "has_code", "digests")}


@dataclass(frozen=True)
class Manifest:
    """The table of contents of a copy or a saved state.

    Attributes:
        python: The `name` and the `bytecode` version of the Python that wrote the pickles.
        records: The pickles, in order.
        uncopied: The variables that could not be pickled, with the reasons.
        partial: The variables whose database connections would come back incomplete, with what they would lack.
        lineage: How many cells had run in each kernel that the variables have lived in. A restore uses it to
            notice other clients' cells.
        is_at_rest: Whether no thread or task was running in the background.
    """

    python: dict[str, str]
    records: tuple[Record, ...]
    uncopied: dict[str, str]
    partial: dict[str, str]
    lineage: dict[str, int]
    is_at_rest: bool = False

    @classmethod
    def from_json(cls, data: Any) -> Manifest:
        """Read a manifest. Raises `TypeError`, `ValueError` or `LookupError` if the data has the wrong shape."""
        python = {key: str(data["python"][key]) for key in ("name", "bytecode")}
        records = tuple(map(Record.from_json, data["records"]))
        if len(records) < 2:
            raise ValueError("The first two records, which hold the state of the process, are missing.")
        lineage = {str(name): int(count) for name, count in dict(data.get("lineage", {})).items()}
        uncopied, partial = reasons(data["uncopied"]), reasons(data.get("partial", {}))
        return cls(python, records, uncopied, partial, lineage, bool(data.get("is_at_rest")))

    def to_json(self) -> dict[str, Any]:
        """Return what a saved state's file has of the manifest."""
        records = [record.to_json() for record in self.records]
        return {"python": self.python, "records": records, "uncopied": self.uncopied}

    @property
    def size(self) -> int:
        """The number of bytes in all the pickles and buffers."""
        return sum(sum(record.sizes) for record in self.records)


def reasons(data: Any) -> dict[str, str]:
    """Convert a kernel's mapping from variables to reasons into one that surely has only strings."""
    return {str(name): str(reason) for name, reason in dict(data).items()}


@dataclass(frozen=True)
class Batch:
    """The part of a copy that one answer from the kernel brings.

    Attributes:
        written: How many bytes the kernel has written to the saved state's file itself. They come before the
            chunk.
        pieces: The digest and the length of each piece in the chunk.
        chunk: The bytes of those pieces.
    """

    written: int
    pieces: list[tuple[str, int]]
    chunk: bytes


class DiskWorker:
    """Runs one function at a time in a thread, so that the host reads or writes its disk while the kernel works."""

    def __init__(self) -> None:
        self._running: asyncio.Future[Any] | None = None

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        """Start calling a function. The previous call must have ended."""

        async def outcome() -> Any:
            try:
                return await call_user(function, *args)
            except Exception as error:
                return error

        self._running = core.spawn(outcome())

    async def result(self) -> Any:
        """Wait for the latest call, and return its result or raise its exception."""
        outcome = self._running and await asyncio.shield(self._running)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def __aenter__(self) -> DiskWorker:
        return self

    async def __aexit__(self, *_: object) -> None:
        # Wait even if cancelled, since the caller is about to close the file or store that the thread uses.
        with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
            await self.result()


async def take(
    session: KernelAccess,
    store_batch: Callable[[Batch], object],
    *,
    known: list[str] | None = None,
    copy: str | None = None,
    files: bool = False,
    file: BinaryIO | None = None,
    released: Collection[str] = (),
) -> Manifest:
    """Have the kernel copy its variables, and return the manifest.

    Args:
        session: The session to copy.
        store_batch: Is called in a thread with each batch, in order.
        known: The digests of the pieces that the host already has. None asks for a saved state.
        copy: The name under which the kernel holds the uncopied values, or None to hold nothing.
        files: Whether to include the content of open database files.
        file: A saved state's file. If the kernel can open it, it writes there itself, from the present position
            on.
        released: The names of closed copies, whose values the kernel is to drop first.
    """
    taking, root = kernel_side.copying.taking, (await session.ready()).folder
    target, offset = (await locate_for_kernel(session, file), file.tell()) if file else (None, 0)
    async with (
        transferring(session, lambda name: KernelCall(taking.abandon, name)) as transfer,
        DiskWorker() as disk,
    ):
        answer, chunk = await transfer.call(
            KernelCall(
                taking.begin,
                transfer.id,
                root=root,
                known=known,
                copy=copy,
                files=files,
                file=target,
                offset=offset,
                released=list(released),
            )
        )
        while True:
            pieces = [(str(digest), int(length)) for digest, length in answer["pieces"]]
            batch = Batch(max(int(answer["written"]), 0), pieces, chunk)
            if (offset := offset + batch.written + len(chunk)) > MAX_COPY_BYTES:
                raise Refusal(f"the variables take more than {MAX_COPY_BYTES >> 30} GiB")
            await disk.result()
            if batch.written or chunk:
                disk.start(store_batch, batch)
            if answer["manifest"] is not None:
                await disk.result()
                return Manifest.from_json(answer["manifest"])
            target = None if chunk else target
            answer, chunk = await transfer.call(KernelCall(taking.proceed, transfer.id, target, offset))


async def locate_for_kernel(session: KernelAccess, file: BinaryIO) -> HostFile | None:
    """Describe an open file so that the kernel can find it. Returns None if the kernel is on another machine."""
    if not (await session.ready()).shared_folder:
        return None
    status = os.fstat(file.fileno())
    return {"path": os.path.abspath(file.name), "identity": [status.st_dev, status.st_ino]}


async def put(
    session: KernelAccess,
    manifest: Manifest,
    deliver: Callable[[Transfer, list[int]], Awaitable[None]],
    purpose: Literal["restore", "fork", "load"],
    copy: str | None = None,
    shared: Collection[str] = (),
) -> RestoreReport:
    """Restore a copy, or load a saved state, in the session's kernel.

    Args:
        session: The session to restore in.
        manifest: The manifest of the copy or the saved state.
        deliver: Sends the kernel the bytes of the records with the given indexes.
        purpose: "restore" for a copy of this session, "fork" for a copy of another, or "load" for a saved state.
        copy: The copy's name, or None for a saved state.
        shared: The real paths of databases that a process outside the cells may have written.
    """
    restoring, kernel = kernel_side.copying.restoring, await session.ready()

    async def outcome(answer: RestoreProgress | None) -> RestoreProgress:
        while answer is None:
            answer = await transfer.call(KernelCall(restoring.proceed, transfer.id))
        return answer

    async with transferring(session, lambda name: KernelCall(restoring.abandon, name)) as transfer:
        answer = await outcome(
            await transfer.call(
                KernelCall(
                    restoring.begin,
                    transfer.id,
                    manifest=manifest.to_json() | {"lineage": manifest.lineage},
                    root=kernel.folder,
                    copy=copy,
                    purpose=purpose,
                    shared=list(shared),
                    is_attached=not kernel.is_ours,
                )
            )
        )
        for _ in range(2):  # The kernel may ask a second time, for the records that it could not unpickle.
            if "needed" in answer:
                await deliver(transfer, list(map(int, answer["needed"])))
                answer = await outcome(None)
        remaining = tuple(map(str, answer["remaining"]))
        return RestoreReport(reasons(answer["missing"]), reasons(answer["uncopied"]), remaining=remaining)


async def send(transfer: Transfer, chunks: Iterator[bytes]) -> None:
    """Send chunks to a kernel that is restoring. Each is read in a thread while the one before it is sent."""
    async with DiskWorker() as disk:
        disk.start(next, chunks, None)
        while chunk := await disk.result():
            disk.start(next, chunks, None)
            await transfer.call(KernelCall(kernel_side.copying.restoring.receive, transfer.id, chunk=chunk))
