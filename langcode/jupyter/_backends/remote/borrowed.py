"""Stand-ins for what a langcode kernel lends: kernels, exact checkpoints, journals, and the notebook's own kernel.

Each has the interface of the real thing, and passes every call on as an order (`loan.py`). So the session treats them
as it treats local ones.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from langcode.errors import CheckpointError, KernelError, RemoteError
from langcode.jupyter._backends.control_stream import Outgoing, TurnEndedError
from langcode.jupyter._backends.interface import Channel, FileView, Kernel, Loss, Message
from langcode.jupyter._backends.remote.loan import Loan
from langcode.jupyter._checkpoints.journaled.journals import (
    FileTracking,
    JournalClient,
    JournalKernels,
    MarkHandle,
    live_kernel,
)
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.sharing import SharedBackend

_POLL_SECONDS = 0.1


class Borrower:
    """What the stand-ins of one backend share. `loan` is replaced if the langcode kernel is.

    Attributes:
        file_view: How the lent kernels see the files, once one has started.
        sandbox: What their sandbox allows, or None if they have none.
    """

    def __init__(self, backend: SharedBackend, loan: Loan, sandbox: Sandbox | None) -> None:
        self.backend, self.loan, self.sandbox = backend, loan, sandbox
        self.file_view: FileView | None = None

    async def start_kernel(self, checkpoint: str | None = None) -> BorrowedKernel:
        """Start a kernel from the checkpoint that has this name, or else a fresh one."""
        kernel = BorrowedKernel(self, uuid.uuid4().hex)
        try:
            return kernel.described(await self.loan.ask("start", name=kernel.name, checkpoint=checkpoint))
        except BaseException:
            self.loan.tell("close", name=kernel.name)
            raise

    async def fetch(
        self, names: Sequence[str], paths: Sequence[str], on_output: Callable[[str], None]
    ) -> tuple[str, list[str], int | None]:
        """Download wheels for the sandbox, as `SessionSandbox.fetch` does. `paths` are left to the kernel."""
        answer = await self.loan.ask("fetch", names=names)
        on_output(str(answer["output"]))
        return str(answer["folder"]), list(paths), answer["status"]


async def _wait_while_connected(loan: Loan, answer: asyncio.Future[Any]) -> bool:
    """Wait for an answer, however slow the connection is, but not while it is down. Returns whether it came."""
    try:
        while not answer.done() and not loan.is_silent:
            await asyncio.wait([answer], timeout=_POLL_SECONDS)
        return answer.done() and answer.exception() is None
    finally:
        answer.cancel()


async def close_loan(loan: Loan) -> None:
    """Give everything back, and disconnect. That deletes the langcode kernel, if the session started it."""
    with anyio.CancelScope(shield=True):
        await _wait_while_connected(loan, loan.begin("end")[0])
        await loan.front.close(gently=True)


class BorrowedKernel(Kernel):
    """A kernel that a langcode kernel has lent. It may be the notebook's own."""

    def __init__(self, borrower: Borrower, name: str) -> None:
        super().__init__()
        self.name, self._borrower, self._loan = name, borrower, borrower.loan
        self._order: Outgoing | None = None
        self._loan.borrowed[name] = self

    def described(self, description: dict[str, Any]) -> BorrowedKernel:
        self.folder = description["folder"]
        self.loses_nothing, self.asks_for_stdin = description["loses_nothing"], description["asks_for_stdin"]
        self._borrower.file_view = FileView(**description["file_view"] | {"real_root": None})
        return self

    @property
    def _is_notebooks(self) -> bool:
        sharing = self._borrower.backend.sharing
        return sharing is not None and sharing.session.kernels.current is self

    def on_news(self, news: dict[str, Any]) -> None:
        if "loss" in news:
            self.loses_nothing = news["loses_nothing"]
            self.report(Loss(str(news["loss"]), exit_code=news["exit_code"]))
        else:
            self.deliver(news["message"])

    def on_end(self, loss: Loss) -> None:
        # A notebook keeps its variables when only the loan ends.
        if self._loan.front.loss is not None or not self._is_notebooks:
            self.loses_nothing = not self._loan.has_left(self._order)
            self.report(loss)

    def send(self, channel: Channel, message: Message) -> None:
        if channel == "stdin":
            self._loan.tell("answer", kernel=self.name, reply=message)
            return
        answer, self._order = self._loan.begin("execute", kernel=self.name, request=message)
        answer.add_done_callback(lambda _: self._on_answer(message, answer.exception()))

    def _on_answer(self, request: Message, error: BaseException | None) -> None:
        if error is None or self._watched is None or self._watched[0] != request["header"]["msg_id"]:
            return
        if isinstance(error, TurnEndedError) and isinstance(cell := self._watched[1], Cell):
            cell.stop()
        self.report(self.explain_silence() or Loss(str(error).rstrip("."), "unknown"))

    def unwatch(self) -> None:
        super().unwatch()
        self._loan.withdraw(
            self._order
        )  # A cell that we gave up on must not run when the connection is back.
        self._order = None

    async def interrupt(self) -> None:
        """The answer comes after the output that is on its way. So a slow connection cannot make a cell seem stuck."""
        await _wait_while_connected(self._loan, self._loan.begin("interrupt", kernel=self.name)[0])

    def explain_silence(self) -> Loss | None:
        if not self._loan.is_silent:
            return None
        fate = "may have run, or may yet" if self._loan.has_left(self._order) else "was not sent"
        trouble = self._loan.front.connection_trouble
        return Loss(f"The connection is down, and the cell {fate}. {trouble[:-1]}", "unknown")

    async def close(self, *, gently: bool = False) -> None:
        backend = self._borrower.backend
        with anyio.CancelScope(shield=True):
            if (
                backend.sharing is not None and self._is_notebooks
            ):  # Only a session that is closing does this.
                await backend.sharing.leave()
            else:
                is_alone = backend.sessions <= 1
                closed, _ = self._loan.begin("close", name=self.name, gently=gently, is_alone=is_alone)
                await _wait_while_connected(self._loan, closed)
        self.report(Loss("The session was closed"))

    async def checkpoint(self, *, force: bool) -> BorrowedCheckpoint:
        point = BorrowedCheckpoint(self._borrower)
        try:
            point.is_at_rest = await self._loan.ask(
                "checkpoint", kernel=self.name, name=point.name, force=force
            )
        except BaseException as error:
            self._loan.tell("close", name=point.name)
            if isinstance(error, KernelError):
                raise CheckpointError(f"The checkpoint failed. {error}") from error
            raise
        return point

    def open_journal(self, options: FileTracking, tell: Callable[[str], None]) -> BorrowedJournal:
        return BorrowedJournal(self._borrower, options, tell, is_notebooks=self._is_notebooks)


class BorrowedCheckpoint:
    """An exact checkpoint, which is a paused process on the server's machine."""

    is_at_rest = False

    def __init__(self, borrower: Borrower) -> None:
        self.name, self._borrower, self._loan = uuid.uuid4().hex, borrower, borrower.loan

    async def start_kernel(self) -> BorrowedKernel:
        if self._loan.ending is not None:
            raise CheckpointError(f"The checkpoint is gone. {self._loan.ending.cause}.")
        try:
            return await self._borrower.start_kernel(checkpoint=self.name)
        except (RemoteError, TurnEndedError) as error:
            raise CheckpointError(f"The checkpoint cannot be restored. {error}") from error

    async def close(self) -> None:
        await _wait_while_connected(self._loan, self._loan.begin("close", name=self.name)[0])


class BorrowedJournal(JournalClient[Any]):
    """A journal on the server's machine. The notebook's session and an attached one share the notebook's journal."""

    def __init__(
        self, borrower: Borrower, options: FileTracking, tell: Callable[[str], None], *, is_notebooks: bool
    ) -> None:
        super().__init__("", {"options": dataclasses.asdict(options), "is_notebooks": is_notebooks})
        self._borrower, self._tell = borrower, tell
        self._with_open_files: weakref.WeakSet[Kernel] = weakref.WeakSet()

    def on_news(self, news: dict[str, Any]) -> None:
        self._tell(str(news["note"]))

    def on_end(self, loss: Loss) -> None:
        """Do nothing. The next mark opens a journal in the next loan."""

    def reserved(self) -> contextlib.AbstractAsyncContextManager[object]:
        sharing = self._borrower.backend.sharing
        return sharing.reserved() if sharing and self._header["is_notebooks"] else contextlib.nullcontext()

    async def _send(self, kernels: JournalKernels, method: str, request: dict[str, Any]) -> dict[str, Any]:
        # A mark may be dropped while a cell runs, and so must not wait for the kernel.
        kernel = None if method == "drop" and not self.needs_turn else live_kernel(kernels)
        return {"value": await self._order(kernel, method, *request["args"], **request["kwargs"])}

    async def _order(self, kernel: Kernel | None, method: str, *args: Any, **kwargs: Any) -> Any:
        loan = self._borrower.loan
        loan.borrowed[self.folder] = self
        answer = await loan.ask("files", **self._describe(kernel, method), args=args, kwargs=kwargs)
        self.is_watched, self.needs_turn = answer["is_watched"], answer["needs_turn"]
        if kernel is not None:
            (self._with_open_files.add if answer["has_open_files"] else self._with_open_files.discard)(kernel)
        return answer["value"]

    def _describe(self, kernel: Kernel | None, method: str) -> dict[str, Any]:
        name = kernel.name if isinstance(kernel, BorrowedKernel) else None
        return {"journal": self.folder, **self._header, "kernel": name, "method": method}

    async def mark(self, kernels: JournalKernels, *, provisional: bool, strict: bool) -> MarkHandle:
        await kernels.ready()
        return await super().mark(kernels, provisional=provisional, strict=strict)

    async def before_cells(self, kernels: JournalKernels) -> None:
        await self._order(await kernels.ready(), "before_cells")

    async def after_cells(self, kernels: JournalKernels, kernel: Kernel | None) -> None:
        if self.is_watched:
            self._borrower.loan.tell("files", **self._describe(kernel, "after_cells"), args=(), kwargs={})
        else:
            await self._order(kernel, "after_cells")

    async def before_restoring(self, kernels: JournalKernels) -> None:
        """Do nothing. The order "restore" includes this step."""

    def has_open_files(self, kernel: Kernel) -> bool:
        return kernel in self._with_open_files

    async def claim_changes(self, kernels: JournalKernels) -> None:
        await self._order(live_kernel(kernels), "claim_changes")

    async def pause(self, kernels: JournalKernels, is_paused: bool) -> None:
        await self._order(live_kernel(kernels), "pause", is_paused)

    async def refuse_connections(self, kernels: JournalKernels, refuses: bool) -> bool:
        return bool(await self._order(live_kernel(kernels), "refuse_connections", refuses))


class NotebookReservation:
    """The `Reservation` of a notebook's kernel. It keeps the notebook told of which kernel has the variables."""

    kernel: Kernel
    others_acted = False
    ended_by: str | None = None

    def __init__(self, borrower: Borrower) -> None:
        self._borrower, self._loan = borrower, borrower.loan
        self._told: dict[str, Any] | None = None

    async def wait_for_turn(self) -> None:
        try:
            answer = await self._loan.ask("reserve")
        except BaseException:
            self._loan.tell("release", has_changed=False, undo=None)
            raise
        known = self._loan.borrowed.get(answer["name"])
        if not isinstance(known, BorrowedKernel):
            known = BorrowedKernel(self._borrower, answer["name"])
        self.kernel, self.others_acted = known.described(answer), answer["others_acted"]
        self._loan.before_order = self._tell_state

    def _tell_state(self) -> None:
        assert self._borrower.backend.sharing is not None
        session = self._borrower.backend.sharing.session
        kernel = session.kernels.current
        copies = session.checkpoints.copies._holding.get(kernel, ()) if kernel else ()
        state = {
            "kernel": kernel.name if isinstance(kernel, BorrowedKernel) else None,
            "copies": [copy.name for copy in copies],
        }
        if state != self._told:
            self._told = state
            self._loan.tell("follow", **state)

    async def release(self, *, has_changed: bool, undo: str | None) -> None:
        answer, _ = self._loan.begin("release", has_changed=has_changed, undo=undo)
        self._loan.before_order = None
        try:
            self.ended_by = await answer
        except KernelError as error:
            if self._loan.ending is None:
                self.ended_by = (
                    f"It is not known whether the notebook has kept this session's last work. {error}"
                )
            else:
                self.ended_by = f"The notebook has not kept this session's last work. {error}"
