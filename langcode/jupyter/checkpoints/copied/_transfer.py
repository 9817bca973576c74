"""Moving a copy out of a kernel and into one. `kernel/copying/taking.py` describes what is moved."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio

from langcode._concurrency import call_user, core
from langcode.jupyter.checkpoints.copied._manifest import Manifest, Record, reasons
from langcode.jupyter.kernel.workspace.wire import Refusal
from langcode.jupyter.workspace._requests import Requests, Session

MAX_COPY_BYTES = 64 << 30


class _Background:
    """Runs one call at a time in a thread, so that the host's disk works while the kernel does."""

    def __init__(self) -> None:
        self._running: asyncio.Future[Any] | None = None

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        self._running = core.spawn(self._outcome(function, *args))

    @staticmethod
    async def _outcome(function: Callable[..., Any], *args: Any) -> Any:
        try:
            return await call_user(function, *args)
        except Exception as error:
            return error

    async def result(self) -> Any:
        outcome = self._running and await asyncio.shield(self._running)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls) -> AsyncIterator[_Background]:
        background = cls()
        try:
            yield background
        finally:  # The caller is about to close what the thread uses.
            with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
                await background.result()


async def take(
    session: Session,
    keep: Callable[[list[tuple[str, int]], bytes], object],
    known: list[str] | None = None,
    copy: str | None = None,
) -> Manifest:
    """Copy the variables out. `keep` is called in a thread, with each chunk's listing of pieces and its bytes."""
    requests, root, size = Requests(session, "copying.taking"), (await session.ready()).folder, 0
    async with requests.transfer(), _Background.open() as background:
        answer, chunk = await requests.fetch("begin", root=root, known=known, copy=copy)
        while True:
            if (size := size + len(chunk)) > MAX_COPY_BYTES:
                raise Refusal(f"they take more than {MAX_COPY_BYTES >> 30} GiB")
            await background.result()
            if chunk:
                background.start(
                    keep, [(str(digest), int(length)) for digest, length in answer["pieces"]], chunk
                )
            if answer["manifest"] is not None:
                await background.result()
                return Manifest.from_json(answer["manifest"])
            answer, chunk = await requests.fetch("proceed")


async def put(
    session: Session,
    manifest: Manifest,
    read: Callable[[list[Record]], Iterator[bytes]],
    copy: str | None = None,
) -> dict[str, str]:
    """Put a copy in, and return what is missing. `read` gives, in a thread, the bytes of the needed records."""
    requests, root = Requests(session, "copying.restoring"), (await session.ready()).folder

    async def outcome(answer: Any) -> Any:
        while answer is None:
            answer = await requests.ask("proceed")
        return answer

    async with requests.transfer(), _Background.open() as background:
        answer = await outcome(await requests.ask("begin", manifest=manifest.to_json(), root=root, copy=copy))
        chunks = read([manifest.records[index] for index in answer["needed"]])
        background.start(next, chunks, None)
        while chunk := await background.result():
            background.start(next, chunks, None)
            await requests.ask("receive", chunk)
        return reasons((await outcome(None))["missing"])
