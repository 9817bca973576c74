"""A kernel that starts in Jupyter's ordinary way: another language's, or an untested ipykernel."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from langcode.errors import CheckpointError, KernelError
from langcode.jupyter.backends._interface import KernelState, Loss, Message
from langcode.jupyter.backends.local._process_kernel import Placement, ProcessKernel

_ASK_SECONDS = 0.01


class StockKernel(ProcessKernel):
    def __init__(self, placement: Placement, description: str, *, interrupt_by_message: bool = False) -> None:
        super().__init__(placement)
        self._description = description
        self._interrupt_by_message = interrupt_by_message

    async def launch(
        self, argv: Sequence[str], environment: dict[str, str], preload: Sequence[str]
    ) -> StockKernel:
        try:
            argv = [word.replace("{connection_file}", self.channels.file) for word in argv]
            await self.process.spawn(argv, environment, self.placement.cwd)
            self.apply_limits()
            self.channels.connect(("stdin", "iopub", "control", "shell"), self.session_id)
            info = await self._greet()
        except BaseException:
            await self.close()
            raise
        self.is_python = info.get("implementation") == "ipython"
        self.setup = (
            ("jupyter.kernel.shell.stock:set_up", {"preload": list(preload)}) if self.is_python else None
        )
        return self

    async def _greet(self) -> dict[str, Any]:
        """Ask who it is until an answer shows on iopub too, which proves the subscription."""
        request, greeting = self.compose("kernel_info_request", {}), _Greeting()
        self.watch(request, greeting)
        self.send("shell", request)
        while not (greeting.info and greeting.published):
            await asyncio.wait([self.process.ended], timeout=_ASK_SECONDS)
            if self.process.ended.done():
                raise KernelError(f"The kernel ({self._description}) {await self.process.explain_failure()}")
            if greeting.info and not greeting.published:
                greeting.info = {}
                request = self.compose("kernel_info_request", {})
                self.watch(request, greeting)
                self.send("shell", request)
        self.unwatch()
        return greeting.info

    async def interrupt(self) -> None:
        if self._interrupt_by_message:
            self.channels.send("control", self.compose("interrupt_request", {}))
        else:
            await super().interrupt()
        # ipykernel does not notice an interrupt during `await` until something wakes its loop.
        self.send("shell", self.compose("kernel_info_request", {}))

    def ask_to_exit(self) -> None:
        self.channels.send("control", self.compose("shutdown_request", {"restart": False}))

    async def checkpoint(self, *, force: bool) -> KernelState:
        raise CheckpointError(
            f"Checkpoints need a Python kernel with ipykernel 6.29 or 7.1 to 7.x, and this is {self._description}."
        )


class _Greeting:
    def __init__(self) -> None:
        self.info: dict[str, Any] = {}
        self.published = False

    def on_message(self, message: Message) -> None:
        if message["msg_type"] == "kernel_info_reply":
            self.info = message["content"]
        else:
            self.published = True

    def on_loss(self, loss: Loss) -> None:
        """`_greet` watches the process itself."""
