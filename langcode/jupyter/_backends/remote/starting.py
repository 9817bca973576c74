"""Starts a session's kernels on a Jupyter server, or attaches to an existing one, and deletes those it started."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import re
import time
import uuid
from collections.abc import Awaitable, Mapping
from typing import Any

import anyio

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import core
from langcode.errors import KernelError, RemoteError, UsageError
from langcode.jupyter._backends.interface import FileView, Kernel
from langcode.jupyter._backends.remote.address import parse_address
from langcode.jupyter._backends.remote.api import Api, NotFoundError
from langcode.jupyter._backends.remote.borrowed import (
    BorrowedKernel,
    Borrower,
    NotebookReservation,
    close_loan,
)
from langcode.jupyter._backends.remote.loan import Loan
from langcode.jupyter._backends.remote.notebooks import find_notebook, normalize_path
from langcode.jupyter._backends.remote.server_kernel import RemoteKernel
from langcode.jupyter._limits import SANDBOX_LIMITS, Limits
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter._session.query import call_in
from langcode.jupyter._session.sharing import SharedBackend

_DELETE_SECONDS = 10
_EXIT_SECONDS = 3
_BUSY_PATIENCE_SECONDS = 0.2
"""How long to wait for an attached kernel's first answer, if it is running another client's cell."""
_IDLE_PATIENCE_SECONDS = 10
_FRAME_BYTES = 256 << 20

_started_kernels: dict[str, Api] = {}
"""The kernels to delete when the host exits, by id. A server keeps a kernel running after its client has left."""


class RemoteBackend(SharedBackend):
    """Gives a session kernels on one server. It takes the arguments of `Jupyter.remote`.

    With `private_cwd`, the kernels work in a temporary folder on the server, which is removed at the end.

    If the server's kernel turns out to be a langcode kernel, the session's kernels are borrowed from that one.
    """

    def __init__(
        self,
        url: str,
        token: str | None,
        *,
        kernel_id: str | None,
        kernel_name: str | None,
        notebook: str | os.PathLike[str] | None,
        headers: Mapping[str, str] | None,
        limits: Limits,
        private_cwd: bool = False,
    ) -> None:
        if kernel_id is not None and not (isinstance(kernel_id, str) and re.fullmatch(r"[\w-]+", kernel_id)):
            raise UsageError(f"kernel_id is a kernel's id, as listed at /api/kernels, not {kernel_id!r}.")
        if kernel_name is not None and not isinstance(kernel_name, str):
            raise UsageError(
                f'kernel_name is the name of a kernelspec, such as "python3", not {kernel_name!r}.'
            )
        if kernel_id is not None and kernel_name is not None:
            raise UsageError("Pass kernel_id to attach to a kernel or kernel_name to start one, not both.")
        if notebook is not None and (kernel_id is not None or kernel_name is not None):
            raise UsageError(
                "notebook names the kernel to attach to. Pass no kernel_id or kernel_name with it."
            )
        if isinstance(notebook, os.PathLike):
            notebook = os.fspath(notebook)
        self._notebook = None if notebook is None else normalize_path(notebook)
        for name in ("memory_bytes", *SANDBOX_LIMITS):
            if getattr(limits, name) is not None:
                raise UsageError(f"Limits.{name} is for local kernels. Set a limit on the server instead.")
        self._api = Api(parse_address(url, token, headers))
        self._attach_to, self._name = kernel_id, kernel_name
        self._private_folder = f"langcode-{uuid.uuid4().hex}" if private_cwd else None
        self._must_remove_folder = self._is_restarting = False
        self._output_bytes = limits.output_bytes
        self._borrower: Borrower | None = None
        self._frame_bytes = max(_FRAME_BYTES, 2 * limits.output_bytes)
        self._specs: dict[str, Any] | None = None
        self._has_attached = False
        self._deletions: set[asyncio.Future[None]] = set()

    @property
    def is_attached(self) -> bool:
        return self._attach_to is not None or self._notebook is not None

    @property
    def _lender(self) -> Borrower | None:
        """What borrows from the session's langcode kernel, if it has one that is alive."""
        return self._borrower if self._borrower is not None and self._borrower.loan.ending is None else None

    @property
    def sandbox(self) -> Sandbox | None:
        """The part of a langcode kernel's sandbox that `install` must know of."""
        return self._borrower.sandbox if self._borrower else None

    @property
    def confinement(self) -> Borrower | None:
        """What downloads packages for that sandbox."""
        return self._borrower

    def file_view(self) -> FileView | None:
        return self._lender.file_view if self._lender else None

    async def start(self) -> Kernel:
        if self._lender is None and (kernel := await self._attach()) is not None:
            return kernel
        is_in_turn = self.sharing is not None and self.sharing.reservation is not None
        if self._lender is not None and self.is_attached and not is_in_turn:
            return BorrowedKernel(self._lender, "")  # The next turn replaces this with the notebook's kernel.
        return await self.start_own()

    async def _attach(self) -> RemoteKernel | None:
        """Connect to the kernel to attach to. Returns None if there is none, or if it is a langcode kernel."""
        await self._kernelspecs()
        if self._notebook is not None:  # The notebook may have been given another kernel since the last time.
            self._notebook, self._attach_to = await find_notebook(self._api, self._notebook)
        if self._attach_to is None or not (model := await self._describe_attached(self._attach_to)):
            return None
        is_busy = model.get("execution_state") == "busy" and not self._has_attached
        kernel = RemoteKernel(self._api, self._attach_to, self._frame_bytes)
        await self._connect(kernel, model, _BUSY_PATIENCE_SECONDS if is_busy else _IDLE_PATIENCE_SECONDS)
        return None if await self._borrow_from(kernel) else kernel

    async def start_own(self) -> Kernel:
        """Start a new kernel, even if the session is attached to someone else's kernel."""
        if self._lender is not None:
            return await self._lender.start_kernel()
        model = await self._create(await self._kernelspecs())
        kernel = RemoteKernel(self._api, model["id"], self._frame_bytes, lambda: self._delete(model["id"]))
        await self._connect(kernel, model, None)
        if borrower := await self._borrow_from(kernel):
            return await borrower.start_kernel()
        if kernel.implementation == "ipython":
            kernel.setup = KernelCall(kernel_side.shell.stock.set_up, private=self._private_folder)
            kernel.before_gentle_close = lambda: self._remove_folder_if_last(kernel)
            self._must_remove_folder = self._private_folder is not None
        return kernel

    async def _borrow_from(self, front: RemoteKernel) -> Borrower | None:
        """If this is a langcode kernel, borrow from it from now on."""
        if front.implementation != "langcode":
            return None
        loan, is_private = Loan(front), self._private_folder is not None
        try:
            sandbox = await loan.open(
                is_attached=not front.is_ours, private_cwd=is_private, output_bytes=self._output_bytes
            )
        except BaseException:
            await front.close()
            raise
        if self._lender is not None:  # A fork has lost its kernel too, and was quicker.
            await close_loan(loan)
        elif self._borrower is None:
            self._borrower = Borrower(self, loan, sandbox)
        else:
            ended, self._borrower.loan = self._borrower.loan, loan
            await ended.front.close()
        return self._borrower

    async def reserve(self) -> NotebookReservation | None:
        while self._borrower is not None and self.is_attached:
            if self._lender is None and (stock := await self._attach()) is not None:
                await stock.close()  # The notebook has another kind of kernel now, which `start` attaches to.
            if self._lender is None:
                break
            reservation = NotebookReservation(self._lender)
            try:
                await reservation.wait_for_turn()
            except RemoteError:
                if self._lender is not None:
                    raise
            else:
                return reservation
        return None

    async def _kernelspecs(self) -> dict[str, Any]:
        self._specs = self._specs or (await self._api.find_kernelspecs())["kernelspecs"]
        return self._specs

    async def _connect(self, kernel: RemoteKernel, model: dict[str, Any], patience: float | None) -> None:
        """Connect to the kernel that the server describes in `model`, and record its kernelspec."""
        try:
            await kernel.connect(patience)
        except BaseException:
            await kernel.close()
            raise
        self._has_attached, self._name = True, model.get("name")
        spec = (await self._kernelspecs()).get(self._name or "", {}).get("spec", {})
        self.kernelspec = {**self.kernelspec, "name": self._name or "python3"} | {
            key: str(spec[key]) for key in ("display_name", "language") if key in spec
        }
        kernel.is_python = self.kernelspec["language"].lower() == "python"

    async def restart(self, kernel: Kernel) -> Kernel:
        """Replace a kernel that we started. Restart an attached one in place, so its notebook stays connected."""
        self._is_restarting = True
        try:
            await kernel.close(gently=True)
        finally:
            self._is_restarting = False
        # This includes a forked session's kernel. A fork must not restart the attached one.
        if kernel.is_ours:
            return await self.start_own()
        if self._attach_to is not None:
            await self._describe_attached(self._attach_to)  # If the kernel is gone, this clears `_attach_to`.
        if self._attach_to is not None:
            await self._api.restart(self._attach_to)
        return await self.start()

    async def _remove_folder_if_last(self, kernel: Kernel) -> None:
        """Remove the private folder through this kernel, if it is the last. The host cannot reach the folder."""
        if self._must_remove_folder and self.sessions <= 1 and not self._is_restarting:
            with contextlib.suppress(KernelError):
                removal = KernelCall(kernel_side.shell.stock.remove_private_folder, str(self._private_folder))
                await call_in(kernel, removal, seconds=_DELETE_SECONDS)
                self._must_remove_folder = False

    async def close(self) -> None:
        if self._borrower is not None:
            await close_loan(self._borrower.loan)
        if self._must_remove_folder:  # The last kernel was busy or dead, so a new one removes the folder.
            with anyio.move_on_after(_DELETE_SECONDS), contextlib.suppress(KernelError):
                await (await self.start_own()).close(gently=True)
        with anyio.move_on_after(_DELETE_SECONDS):
            while self._deletions:
                await asyncio.wait(self._deletions)
        for deletion in self._deletions:
            deletion.cancel()
        await self._api.close()

    async def _describe_attached(self, kernel_id: str) -> dict[str, Any] | None:
        """Return the server's description of the attached kernel.

        If the kernel was deleted after we attached, return None. The session starts its own kernels from then
        on.
        """
        try:
            return await self._api.describe(kernel_id)
        except NotFoundError:
            if not self._has_attached or self._notebook is not None:
                raise RemoteError(
                    f"The server at {self._api.root} has no kernel {kernel_id}. It lists them at /api/kernels."
                ) from None
        self._attach_to = None
        return None

    async def _create(self, specs: dict[str, Any]) -> dict[str, Any]:
        if self._name is not None and self._name.lower() not in map(str.lower, specs):
            raise RemoteError(
                f"The server at {self._api.root} has no kernelspec {self._name!r}. It has: {', '.join(specs)}."
            )
        creating = core.spawn(self._api.start_kernel(self._name))
        try:
            model = await asyncio.shield(creating)
        except asyncio.CancelledError:
            # The server will start the kernel although we no longer want it.
            self._spawn_deletion(self._delete_once_started(creating))
            raise
        _started_kernels[model["id"]] = self._api
        return model

    async def _delete_once_started(self, creating: Awaitable[dict[str, Any]]) -> None:
        with contextlib.suppress(RemoteError):
            await self._delete((await creating)["id"])

    def _delete(self, kernel_id: str) -> asyncio.Future[None]:
        async def delete() -> None:
            with anyio.move_on_after(_DELETE_SECONDS):
                await self._api.delete(kernel_id)
            _started_kernels.pop(kernel_id, None)

        return self._spawn_deletion(delete())

    def _spawn_deletion(self, work: Awaitable[None]) -> asyncio.Future[None]:
        """Run a kernel's deletion in the background. `close` waits for it."""
        deletion = core.spawn(work)
        self._deletions.add(deletion)
        deletion.add_done_callback(self._deletions.discard)
        return deletion


@atexit.register
def _delete_unclosed_kernels() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for kernel_id, api in _started_kernels.copy().items():
        if time.monotonic() < deadline:
            api.delete_at_exit(kernel_id)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started_kernels.clear)
