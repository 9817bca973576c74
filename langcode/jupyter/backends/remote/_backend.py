"""A session's kernels on one server: those that it starts, or the one that it was told to attach to."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import re
import time
from collections.abc import Awaitable, Mapping
from typing import Any

import anyio

from langcode._concurrency import core
from langcode.errors import RemoteError, UsageError
from langcode.jupyter._limits import Limits
from langcode.jupyter.backends._interface import Backend, Kernel
from langcode.jupyter.backends.remote._address import parse_address
from langcode.jupyter.backends.remote._api import Api, NotFoundError
from langcode.jupyter.backends.remote._kernel import RemoteKernel

_DELETE_SECONDS = 10
_EXIT_SECONDS = 3
_BUSY_PATIENCE_SECONDS = 0.2
_IDLE_PATIENCE_SECONDS = 10
_FRAME_BYTES = 256 << 20

_started: dict[str, Api] = {}
"""By kernel id. Nothing on a server ends a kernel whose client has left."""


class RemoteBackend(Backend):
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
        self._api = Api(parse_address(url, token, headers))
        self._attach_to, self._name, self._private_cwd = kernel_id, kernel_name, private_cwd
        self._frame_bytes = max(_FRAME_BYTES, 2 * limits.output_bytes)
        self._specs: dict[str, Any] | None = None
        self._has_attached = False
        self._errands: set[asyncio.Future[None]] = set()

    async def start(self) -> Kernel:
        self._specs = self._specs or await self._api.find_kernelspecs()
        specs = self._specs["kernelspecs"]
        if self._attach_to is not None and (model := await self._find(self._attach_to)):
            is_busy = model.get("execution_state") == "busy" and not self._has_attached
            patience = _BUSY_PATIENCE_SECONDS if is_busy else _IDLE_PATIENCE_SECONDS
            kernel = RemoteKernel(self._api, self._attach_to, self._frame_bytes, None)
        else:
            model, patience = await self._create(specs), None
            kernel = RemoteKernel(
                self._api, model["id"], self._frame_bytes, lambda: self._delete(model["id"])
            )
        try:
            await kernel.connect(patience)
        except BaseException:
            await kernel.close()
            raise
        self._has_attached, self._name = True, model.get("name")
        spec = specs.get(self._name, {}).get("spec", {})
        self.kernelspec = {**self.kernelspec, "name": self._name or "python3"} | {
            key: str(spec[key]) for key in ("display_name", "language") if key in spec
        }
        kernel.is_python = self.kernelspec["language"].lower() == "python"
        if kernel.is_ours and kernel.is_ipykernel:
            kernel.setup = "jupyter.kernel.shell.stock:set_up", {"private_folder": self._private_cwd}
        return kernel

    async def restart(self, kernel: Kernel) -> Kernel:
        """An attached kernel keeps its id, so that its notebook stays connected."""
        await kernel.close(gently=True)
        if self._attach_to is not None:
            await self._find(self._attach_to)
        if self._attach_to is not None:
            await self._api.restart(self._attach_to)
        return await self.start()

    async def close(self) -> None:
        with anyio.move_on_after(_DELETE_SECONDS):
            while self._errands:
                await asyncio.wait(self._errands)
        for errand in self._errands:
            errand.cancel()
        await self._api.close()

    async def _find(self, kernel_id: str) -> dict[str, Any] | None:
        """If it has gone since we first attached, the session carries on in kernels of its own."""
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
            self._run_errand(self._undo(creating))  # The server goes on to start it.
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

        return self._run_errand(delete())

    def _run_errand(self, work: Awaitable[None]) -> asyncio.Future[None]:
        errand = core.spawn(work)
        self._errands.add(errand)
        errand.add_done_callback(self._errands.discard)
        return errand


@atexit.register
def _delete_the_unclosed() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for kernel_id, api in _started.copy().items():
        if time.monotonic() < deadline:
            api.delete_at_exit(kernel_id)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)
