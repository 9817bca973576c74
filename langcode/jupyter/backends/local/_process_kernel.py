"""What all local kernels share: a supervised process, reached over ZeroMQ."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from dataclasses import dataclass

import anyio

from langcode.jupyter._limits import Limits
from langcode.jupyter.backends._interface import Backend, Channel, Kernel, Loss, Message
from langcode.jupyter.backends.forked._site import Site
from langcode.jupyter.backends.forked._supervisor import Ending, Process
from langcode.jupyter.backends.local._channels import Channels

_EXIT_SECONDS = 1


@dataclass(frozen=True)
class Placement:
    """Where and how a backend's kernels run."""

    backend: Backend
    site: Site
    cwd: str
    limits: Limits


class ProcessKernel(Kernel):
    def __init__(self, placement: Placement, process: Process | None = None) -> None:
        super().__init__()
        self.placement, self.folder = placement, placement.cwd
        self.channels = Channels(placement.site.folder, self.deliver)
        self.process = process or Process(placement.site.supervisor)
        self.process.ended.add_done_callback(lambda ended: self._on_end(ended.result()))

    def apply_limits(self) -> None:
        if (memory_bytes := self.placement.limits.memory_bytes) is not None:
            self.process.ask("limit", memory_bytes=memory_bytes)

    def send(self, channel: Channel, message: Message) -> None:
        self.channels.send(channel, message)

    async def interrupt(self) -> None:
        await self.process.interrupt()

    async def close(self, *, gently: bool = False) -> None:
        with anyio.move_on_after(_EXIT_SECONDS, shield=True):
            if gently and self.loss is None:
                self.ask_to_exit()
                await asyncio.shield(self.process.ended)
        await self.process.end()
        self._on_end(Ending(None))

    @abstractmethod
    def ask_to_exit(self) -> None: ...

    def disconnect(self) -> None:
        self.channels.close()

    def _on_end(self, ending: Ending) -> None:
        self.disconnect()
        cause = f"The kernel {ending}"
        if ending.over_limit:
            limit = self.placement.limits.memory_bytes or 0
            cause = f"The kernel was killed for using more than its memory limit of {limit / 2**20:,.0f} MiB"
            cause += " (Limits.memory_bytes)"
        self.report(Loss(cause, exit_code=ending.code))
