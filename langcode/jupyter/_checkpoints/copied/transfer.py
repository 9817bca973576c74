"""Moving a copy out of a kernel and into one. `_kernel/copying/taking.py` describes what is moved."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import anyio

from langcode._kernel.copying import host_file
from langcode._kernel.transfer.wire import Refusal
from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.loops import call_user, core
from langcode.jupyter._checkpoints.copied.manifest import Manifest, reasons
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._workspace.transfer import KernelAccess, Transfer, transferring

MAX_COPY_BYTES = 64 << 30


@dataclass(frozen=True)
class Batch:
    """What one request brings of a copy.

    Attributes:
        written: How many bytes the kernel has put in the file itself. They come before the chunk.
        pieces: The digest and the length of each piece in the chunk.
    """

    written: int
    pieces: list[tuple[str, int]]
    chunk: bytes


class DiskWorker:
    """Runs one call at a time in a thread, so that the host's disk works while the kernel does."""

    def __init__(self) -> None:
        self._running: asyncio.Future[Any] | None = None

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        """Begin a call. The one before it must have ended."""

        async def outcome() -> Any:
            try:
                return await call_user(function, *args)
            except Exception as error:
                return error

        self._running = core.spawn(outcome())

    async def result(self) -> Any:
        """Wait for the latest call, and return or raise as it did."""
        outcome = self._running and await asyncio.shield(self._running)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def __aenter__(self) -> DiskWorker:
        return self

    async def __aexit__(self, *_: object) -> None:
        # The caller is about to close what the thread uses.
        with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
            await self.result()


async def take(
    session: KernelAccess,
    keep: Callable[[Batch], object],
    *,
    known: list[str] | None = None,
    copy: str | None = None,
    files: bool = False,
    file: BinaryIO | None = None,
) -> Manifest:
    """Copy the variables out, calling `keep` in a thread. The kernel may write to `file`, from its position on."""
    taking, root = kernel_side.copying.taking, (await session.ready()).folder
    target, offset = (await offer(session, file), file.tell()) if file else (None, 0)
    async with (
        transferring(session, lambda name: Call(taking.abandon, name)) as transfer,
        DiskWorker() as background,
    ):
        answer, chunk = await transfer.call(
            Call(
                taking.begin,
                transfer.id,
                root=root,
                known=known,
                copy=copy,
                files=files,
                file=target,
                offset=offset,
            )
        )
        while True:
            pieces = [(str(digest), int(length)) for digest, length in answer["pieces"]]
            batch = Batch(max(int(answer["written"]), 0), pieces, chunk)
            if (offset := offset + batch.written + len(chunk)) > MAX_COPY_BYTES:
                raise Refusal(f"they take more than {MAX_COPY_BYTES >> 30} GiB")
            await background.result()
            if batch.written or chunk:
                background.start(keep, batch)
            if answer["manifest"] is not None:
                await background.result()
                return Manifest.from_json(answer["manifest"])
            target = None if chunk else target
            answer, chunk = await transfer.call(Call(taking.proceed, transfer.id, target, offset))


async def offer(session: KernelAccess, file: BinaryIO) -> dict[str, Any] | None:
    """How the kernel can look for an open file, or None if it is on another machine."""
    return host_file.describe(file) if (await session.ready()).shared_folder else None


async def put(
    session: KernelAccess,
    manifest: Manifest,
    deliver: Callable[[Transfer, list[int]], Awaitable[None]],
    purpose: Literal["restore", "fork", "load"],
    copy: str | None = None,
    shared: Collection[str] = (),
) -> RestoreReport:
    """Put a copy in. `deliver` gets the bytes of the records with the given indexes to the kernel."""
    restoring, kernel = kernel_side.copying.restoring, await session.ready()

    async def outcome(answer: Any) -> Any:
        while answer is None:
            answer = await transfer.call(Call(restoring.proceed, transfer.id))
        return answer

    async with transferring(session, lambda name: Call(restoring.abandon, name)) as transfer:
        answer = await outcome(
            await transfer.call(
                Call(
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
        for _ in range(2):  # The kernel asks again for the records that it could not unpickle.
            if "needed" in answer:
                await deliver(transfer, list(map(int, answer["needed"])))
                answer = await outcome(None)
        remaining = tuple(map(str, answer["remaining"]))
        return RestoreReport(reasons(answer["missing"]), reasons(answer["uncopied"]), remaining=remaining)


async def send(transfer: Transfer, chunks: Iterator[bytes]) -> None:
    """Deliver bytes in chunks. The iterator is advanced in a thread."""
    async with DiskWorker() as background:
        background.start(next, chunks, None)
        while chunk := await background.result():
            background.start(next, chunks, None)
            await transfer.call(Call(kernel_side.copying.restoring.receive, transfer.id, chunk=chunk))
