"""Carries out one client's orders on a local backend. `_backends/remote/borrowed.py` gives them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import sys
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from langcode._support.loops import core
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import Backend, Kernel, KernelState, Loss, Message
from langcode.jupyter._backends.local.systems import local_backend
from langcode.jupyter._limits import Limits
from langcode.jupyter._served.agent_turns import AgentTurn, SharedNotebook
from langcode.jupyter._served.lent_files import LentJournal
from langcode.jupyter._session.cell import Cell
from langcode.jupyter._session.query import call_in

T = TypeVar("T")

ORDERS = ("start", "execute", "answer", "interrupt", "checkpoint", "close", "files", "fetch")
"""The methods of `Orders` that a client may call."""
TURN_ORDERS = ("reserve", "follow", "release")
"""Those that an attached client calls too."""

_DROPPABLE = ("stream", "display_data", "update_display_data")
_DROPPED = {"reason": "Output was left out here, since it came faster than the connection could carry it."}
_CHARS_AFTER_INTERRUPT = 1 << 18
_OBEYING_SECONDS = 0.4
_NO_LIMITS = Limits(code_bytes=sys.maxsize)


class LoanClient(Protocol):
    """The connection to the client. `lending.py` describes the methods."""

    def send(self, value: object, instead: object = None) -> None: ...

    def shorten(self, chars: int) -> None: ...

    def announce(self, state: str) -> None: ...


class _LentCell(Cell):
    """A client's request. The client decides when to interrupt it, and keeps its output."""

    def __init__(self, request: Message, pass_on: Callable[[Message], None]) -> None:
        content = request["content"]
        expression = content["user_expressions"].get("result")
        super().__init__(content["code"], _NO_LIMITS, timeout=None, expression=expression)
        self.ended: asyncio.Future[None] = core.loop.create_future()
        self._given, self._pass_on = request, pass_on

    def _request(self, kernel: Kernel) -> Message:
        # To the kernel, the front and its clients are one client. Otherwise it would refuse to undo a client's cell.
        return self._given | {"header": self._given["header"] | {"session": kernel.session_id}}

    def on_message(self, message: Message) -> None:
        self._pass_on(message)
        if message["msg_type"] in ("status", "execute_input", "execute_reply"):
            super().on_message(message)


@dataclasses.dataclass
class _LentKernel:
    kernel: Kernel
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    """Held by each order that makes a request of the kernel."""
    cell: _LentCell | None = None
    is_loss_told: bool = False


class Orders:
    """What one client has been lent. The client chooses the names of its kernels, checkpoints and journals."""

    def __init__(
        self,
        notebook: SharedNotebook,
        client: LoanClient,
        *,
        is_attached: bool,
        private_cwd: bool,
        output_bytes: int,
    ) -> None:
        self.is_attached = is_attached
        self._notebook, self._client, self._output_bytes = notebook, client, output_bytes
        self._backend = (
            notebook.session.backend
            if is_attached
            else _new_backend(notebook.options, private_cwd, output_bytes)
        )
        self._backend.sessions += 1
        self._kernels: dict[str, _LentKernel] = {}
        self._checkpoints: dict[str, KernelState] = {}
        self._journals: dict[str, LentJournal] = {}
        self._making: dict[str, asyncio.Future[Any]] = {}
        self._why_freed = ""
        self._ending: asyncio.Future[None] | None = None
        self._turn: AgentTurn | None = None
        self._notebooks_name: str | None = None
        """The name of the kernel that has the notebook's variables, during a turn."""
        self._last_turn: tuple[str, Kernel, int] | None = None
        """That name and that kernel at the end of the last turn, and the version of the notebook's session."""
        self._copies: list[str] = []

    async def carry_out(self, order: str, arguments: dict[str, Any]) -> object:
        if self._ending is not None:
            raise KernelError("The session is closed.")
        turn = self._turn
        is_cleaning_up = order == "close" or arguments.get("method") in ("drop", "close")
        if turn is None or order in TURN_ORDERS or is_cleaning_up:
            return await getattr(self, order)(**arguments)
        await turn.raise_if_ended_early()
        try:
            return await getattr(self, order)(**arguments)
        finally:
            await turn.raise_if_ended_early()

    # Kernels and checkpoints

    async def start(self, name: str, checkpoint: str | None) -> dict[str, Any]:
        """Start a kernel from a checkpoint, or else a fresh one."""

        async def start() -> Kernel:
            if checkpoint is None:
                kernel = await _set_up(await self._backend.start())
            elif checkpoint in self._checkpoints:
                kernel = await self._checkpoints[checkpoint].start_kernel()
            else:
                raise CheckpointError(f"The checkpoint has been freed. {self._why_freed}".strip())
            self._kernels[name] = _LentKernel(kernel)
            return kernel

        return self._describe(await self._make(name, start()))

    def _describe(self, kernel: Kernel) -> dict[str, Any]:
        view = self._backend.file_view()
        return {
            "folder": kernel.folder,
            "loses_nothing": kernel.loses_nothing,
            "asks_for_stdin": kernel.asks_for_stdin,
            "file_view": view and dataclasses.asdict(view),
        }

    async def _make(self, name: str, making: Awaitable[T]) -> T:
        """Wait for a new kernel or checkpoint. A client that gives up waiting closes its name, which cancels that."""
        task = core.spawn(making)
        self._making[name] = task
        await asyncio.wait([task])
        del self._making[name]
        if task.cancelled():
            raise KernelError("It was closed before it was ready.")
        return task.result()

    def _lent(self, name: str) -> _LentKernel:
        if name not in self._kernels:
            raise KernelError(
                "The session has no such kernel, or it is not the session's turn on the notebook."
            )
        return self._kernels[name]

    async def checkpoint(self, kernel: str, name: str, force: bool) -> bool:
        """Take an exact checkpoint, and return whether the kernel was at rest."""
        lent = self._lent(kernel)

        async def take() -> bool:
            async with lent.lock:
                point = self._checkpoints[name] = await lent.kernel.checkpoint(force=force)
            return point.is_at_rest

        return await self._make(name, take())

    async def close(self, name: str, gently: bool = False, is_alone: bool = False) -> None:
        """End a kernel or a checkpoint. `is_alone` says that the client has no other session."""
        if (making := self._making.get(name)) is not None:
            making.cancel()
            await asyncio.wait([making])
        if name in self._checkpoints:
            await self._checkpoints.pop(name).close()
        elif name in self._kernels:
            if not self.is_attached:
                self._backend.sessions = 1 if is_alone else 2
            await self._kernels.pop(name).kernel.close(gently=gently)

    def tell_losses(self) -> None:
        for name, lent in self._kernels.items():
            loss, cell = lent.kernel.loss, lent.cell
            if loss is not None and not lent.is_loss_told and not self._is_muted(name):
                lent.is_loss_told = True
                news = {"loss": loss.cause, "exit_code": loss.exit_code}
                self._client.send(
                    {"to": name, **news, "loses_nothing": lent.kernel.loses_nothing or not cell}
                )

    def _is_muted(self, name: str) -> bool:
        """Whether the notebook has taken this kernel back. The client then hears only why."""
        return name == self._notebooks_name and self._turn is not None and self._turn.cause is not None

    # Cells

    async def execute(self, kernel: str, request: Message) -> None:
        """Send a request to a kernel, and pass on its messages until it has ended."""
        lent = self._lent(kernel)
        cell = _LentCell(request, lambda message: self._pass_on(kernel, message))
        async with lent.lock, contextlib.AsyncExitStack() as stack:
            # During the wait, the notebook may have taken the kernel back.
            if self._lent(kernel).kernel.loss is not None:
                return
            lent.cell = cell
            stack.callback(cell.ended.set_result, None)
            stack.callback(setattr, lent, "cell", None)
            stack.callback(self.tell_losses)
            if self._turn is not None and kernel == self._notebooks_name:
                await stack.enter_async_context(self._turn.around(cell, lent.kernel))
            elif not self.is_attached and not cell.is_query:
                self._client.announce("busy")
                stack.callback(self._client.announce, "idle")
            if request["content"]["allow_stdin"]:
                await lent.kernel.prepare_to_answer()
            await cell.run(lent.kernel)

    def _pass_on(self, name: str, message: Message) -> None:
        if not self._is_muted(name):
            kept = {
                part: message[part]
                for part in ("header", "msg_type", "parent_header", "content")
                if part in message
            }
            notice = {
                "msg_type": "output_dropped",
                "parent_header": message["parent_header"],
                "content": _DROPPED,
            }
            instead = {"to": name, "message": notice} if message["msg_type"] in _DROPPABLE else None
            self._client.send({"to": name, "message": kept}, instead)
            self._client.shorten(self._output_bytes)

    async def answer(self, kernel: str, reply: Message) -> None:
        """Pass on the answer to a cell's input request."""
        self._lent(kernel).kernel.send("stdin", reply)

    async def interrupt(self, kernel: str) -> None:
        """Interrupt the running cell, and give it a moment to end. That end need not wait behind a flood of output."""
        lent = self._lent(kernel)
        if (cell := lent.cell) is not None:
            await lent.kernel.interrupt()
            await asyncio.wait([cell.ended], timeout=_OBEYING_SECONDS)
        self._client.shorten(_CHARS_AFTER_INTERRUPT)

    def stop(self) -> bool:
        """Act on the stop button, or on the server's request for an interrupt. Returns whether that ended a turn."""
        if self._turn is not None and self._turn.has_begun:
            return self._turn.end_early("The notebook's owner pressed stop")
        if not self.is_attached:
            for lent in self._kernels.values():
                if lent.cell is not None:
                    core.spawn(lent.kernel.interrupt())
        return False

    # Files and packages

    async def files(
        self,
        journal: str,
        options: dict[str, Any],
        is_notebooks: bool,
        kernel: str | None,
        method: str,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> dict[str, Any]:
        """Call a method of a `LentJournal`, which is opened at its first use."""
        if journal not in self._journals:

            def tell(note: str) -> None:
                self._client.send({"to": journal, "note": note})

            shared = self._notebook.session if is_notebooks and self.is_attached else None
            self._journals[journal] = LentJournal(self._backend, options, tell, shared)
        lent, files = self._kernels.get(kernel or ""), self._journals[journal]
        if files.is_shared and method not in ("drop", "close"):
            if self._turn is None:
                raise KernelError("It is not the session's turn on the notebook.")
            self._turn.files = files
        if method == "close":
            del self._journals[journal]
        async with lent.lock if lent else contextlib.nullcontext():
            return await files.answer(lent.kernel if lent else None, method, args, kwargs)

    async def fetch(self, names: list[str]) -> dict[str, Any]:
        """Download wheels for the sandbox."""
        backend: Any = self._backend
        output: list[str] = []
        folder, _, status = await backend.confinement.fetch(names, [], output.append)
        return {"folder": folder, "status": status, "output": "".join(output)}

    # Turns on the notebook's kernel

    async def reserve(self) -> dict[str, Any]:
        """Wait for a turn, and describe the notebook's kernel."""
        if not self.is_attached:
            raise KernelError("Only an attached session can reserve the notebook's kernel.")
        turn = self._turn = AgentTurn(self._notebook, self._client.announce, self._give_back)
        kernel, version = await turn.begin()
        name, last_kernel, last_version = self._last_turn or ("", None, None)
        name = self._notebooks_name = name if kernel is last_kernel else uuid.uuid4().hex
        self._kernels[name] = _LentKernel(kernel)
        return self._describe(kernel) | {"name": name, "others_acted": version != last_version}

    async def follow(self, kernel: str | None, copies: list[str]) -> None:
        """Note which kernel has the notebook's variables now, and for which copies it holds values."""
        self._copies = copies
        if self._turn is None or self._turn.cause is None:
            self._notebooks_name = kernel
        elif kernel is not None and kernel != self._notebooks_name:  # It came too late to be kept.
            await self.close(kernel)

    def _give_back(self) -> Kernel | None:
        """Return the kernel that has the notebook's variables. The client can no longer use it."""
        lent = self._kernels.pop(self._notebooks_name or "", None)
        return lent.kernel if lent else None

    async def release(self, has_changed: bool, undo: str | None) -> str | None:
        """End the turn. If it has been taken back, returns why, and what became of its work."""
        turn, name = self._turn, self._notebooks_name
        if turn is None:
            return None
        lent = self._kernels.get(name or "")
        await turn.release(has_changed=has_changed, undo=undo)
        if turn is self._turn:
            self._turn = self._notebooks_name = None
        if turn.has_begun:
            self._last_turn = (
                (name, lent.kernel, turn.version) if name and lent and turn.cause is None else None
            )
        return turn.outcome

    # Cleaning up

    async def undo_unfinished_work(self, cause: str) -> None:
        """End any preview or attempt that is under way, and put its files back. The client can restore the rest."""
        for files in list(self._journals.values()):
            await files.undo_unfinished_work(Loss(f"{cause}, and ended its unfinished work"))

    async def free_checkpoints(self, cause: str) -> None:
        self._why_freed = f"{cause}."
        for name in list(self._checkpoints):
            await self.close(name)
        for files in list(self._journals.values()):
            await files.drop_marks()

    async def end(self, cause: str) -> None:
        self._ending = self._ending or core.spawn(self._end(cause))
        await asyncio.shield(self._ending)

    async def _end(self, cause: str) -> None:
        if (turn := self._turn) is not None:
            await turn.release(has_changed=False, undo=cause)
        for name in [*self._making, *self._kernels, *self._checkpoints]:
            await self.close(name)
        while self._journals:
            await self._journals.popitem()[1].close(None)
        if self.is_attached:
            self._backend.sessions -= 1
            self._notebook.forget_copies(self._copies)
        else:
            await self._backend.close()


async def _set_up(kernel: Kernel) -> Kernel:
    setup, kernel.setup = kernel.setup, None
    try:
        if setup is not None:
            await call_in(kernel, setup, seconds=None)
    except BaseException:
        await kernel.close()
        raise
    return kernel


def _new_backend(options: dict[str, Any], private_cwd: bool, output_bytes: int) -> Backend:
    """Return a backend like the notebook's, but whose cells behave as scripts. `options` are the kernelspec's."""
    limits = dataclasses.replace(options.get("limits", Limits()), output_bytes=output_bytes)
    return local_backend(
        env=options.get("env"),
        cwd=None if private_cwd or limits.disk_bytes else os.getcwd(),
        private_cwd=private_cwd,
        environ=None,
        inherit_environ=options.get("sandbox") is None,
        kernel_name=None,
        preload=options.get("preload", ()),
        limits=limits,
        sandbox=options.get("sandbox"),
    )
