"""A session's kernels on one server: those that it starts, or the one that it was told to attach to."""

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

from langcode._support.kernel_calls import Call, kernel_side
from langcode._support.loops import core
from langcode.errors import KernelError, RemoteError, UsageError
from langcode.jupyter._backends.interface import Backend, Kernel
from langcode.jupyter._backends.remote.address import parse_address
from langcode.jupyter._backends.remote.api import Api, NotFoundError
from langcode.jupyter._backends.remote.kernel import RemoteKernel
from langcode.jupyter._limits import SANDBOX_LIMITS, Limits
from langcode.jupyter._session.query import call_in

_DELETE_SECONDS = 10
_EXIT_SECONDS = 3
_BUSY_PATIENCE_SECONDS = 0.2
_IDLE_PATIENCE_SECONDS = 10
_FRAME_BYTES = 256 << 20

_started: dict[str, Api] = {}
"""The kernels to delete at exit, by id, since a server does not end a kernel whose client has left."""


class RemoteBackend(Backend):
    """Takes the arguments of `Jupyter.remote`. With `private_cwd`, its kernels share a temporary folder."""

    def __init__(
        self,
        url: str,
        token: str | None,
        *,
        kernel_id: str | None,
        kernel_name: str | None,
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
        for name in ("memory_bytes", *SANDBOX_LIMITS):
            if getattr(limits, name) is not None:
                raise UsageError(f"Limits.{name} is for local kernels. Set a limit on the server instead.")
        self._api = Api(parse_address(url, token, headers))
        self._attach_to, self._name = kernel_id, kernel_name
        self._private_folder = f"langcode-{uuid.uuid4().hex}" if private_cwd else None
        self._must_remove_folder = self._is_restarting = False
        self._frame_bytes = max(_FRAME_BYTES, 2 * limits.output_bytes)
        self._specs: dict[str, Any] | None = None
        self._has_attached = False
        self._deletions: set[asyncio.Future[None]] = set()

    async def start(self) -> Kernel:
        await self._kernelspecs()
        if self._attach_to is not None and (model := await self._find(self._attach_to)):
            is_busy = model.get("execution_state") == "busy" and not self._has_attached
            patience = _BUSY_PATIENCE_SECONDS if is_busy else _IDLE_PATIENCE_SECONDS
            return await self._connect(
                RemoteKernel(self._api, self._attach_to, self._frame_bytes), model, patience
            )
        return await self.start_own()

    async def start_own(self) -> RemoteKernel:
        """Start a new kernel, even if the session is attached to someone else's."""
        model = await self._create(await self._kernelspecs())
        kernel = RemoteKernel(self._api, model["id"], self._frame_bytes, lambda: self._delete(model["id"]))
        await self._connect(kernel, model, None)
        if kernel.is_ipykernel:
            kernel.setup = Call(kernel_side.shell.stock.set_up, private=self._private_folder)
            kernel.before_gentle_close = lambda: self._remove_folder_if_last(kernel)
            self._must_remove_folder = self._private_folder is not None
        return kernel

    async def _kernelspecs(self) -> dict[str, Any]:
        self._specs = self._specs or (await self._api.find_kernelspecs())["kernelspecs"]
        return self._specs

    async def _connect(self, kernel: RemoteKernel, model: dict[str, Any], patience: float | None) -> Kernel:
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
        return kernel

    async def restart(self, kernel: Kernel) -> Kernel:
        """An attached kernel keeps its id, so that its notebook stays connected."""
        self._is_restarting = True
        try:
            await kernel.close(gently=True)
        finally:
            self._is_restarting = False
        if kernel.is_ours:  # Also that of a fork, which must leave the attached kernel alone.
            return await self.start_own()
        if self._attach_to is not None:
            await self._find(self._attach_to)
        if self._attach_to is not None:
            await self._api.restart(self._attach_to)
        return await self.start()

    async def _remove_folder_if_last(self, kernel: Kernel) -> None:
        """Only a kernel can reach the folder, so the last one removes it before it is shut down."""
        if self._must_remove_folder and self.sessions <= 1 and not self._is_restarting:
            with contextlib.suppress(KernelError):
                removal = Call(kernel_side.shell.stock.remove_private_folder, str(self._private_folder))
                await call_in(kernel, removal, seconds=_DELETE_SECONDS)
                self._must_remove_folder = False

    async def close(self) -> None:
        if self._must_remove_folder:  # The last kernel was busy or dead.
            with anyio.move_on_after(_DELETE_SECONDS), contextlib.suppress(KernelError):
                await (await self.start_own()).close(gently=True)
        with anyio.move_on_after(_DELETE_SECONDS):
            while self._deletions:
                await asyncio.wait(self._deletions)
        for deletion in self._deletions:
            deletion.cancel()
        await self._api.close()

    async def _find(self, kernel_id: str) -> dict[str, Any] | None:
        """Describe the attached kernel. If it has gone since we attached, return None and stop using it."""
        try:
            return await self._api.describe(kernel_id)
        except NotFoundError:
            if not self._has_attached:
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
            self._keep_until_close(self._undo(creating))  # The server goes on to start it.
            raise
        _started[model["id"]] = self._api
        return model

    async def _undo(self, creating: Awaitable[dict[str, Any]]) -> None:
        with contextlib.suppress(RemoteError):
            await self._delete((await creating)["id"])

    def _delete(self, kernel_id: str) -> asyncio.Future[None]:
        async def delete() -> None:
            with anyio.move_on_after(_DELETE_SECONDS):
                await self._api.delete(kernel_id)
            _started.pop(kernel_id, None)

        return self._keep_until_close(delete())

    def _keep_until_close(self, work: Awaitable[None]) -> asyncio.Future[None]:
        deletion = core.spawn(work)
        self._deletions.add(deletion)
        deletion.add_done_callback(self._deletions.discard)
        return deletion


@atexit.register
def _delete_the_unclosed() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for kernel_id, api in _started.copy().items():
        if time.monotonic() < deadline:
            api.delete_at_exit(kernel_id)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)
