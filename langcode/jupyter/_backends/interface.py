"""What a session needs of a backend and of its kernels."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from langcode._kernel.shell import wire
from langcode._support.kernel_calls import Call
from langcode.errors import CheckpointError

Message = dict[str, Any]
"""A Jupyter message. Those from a kernel need only `msg_type`, `parent_header` and `content`."""

Channel = Literal["shell", "stdin"]


@dataclass(frozen=True)
class Loss:
    """Why a cell's end will never be heard."""

    cause: str
    """A sentence without its full stop, such as "The kernel died of SIGSEGV"."""
    status: Literal["died", "unknown"] = "died"
    exit_code: int | None = None


class KernelListener(Protocol):
    def on_message(self, message: Message) -> None: ...

    def on_loss(self, loss: Loss) -> None: ...


class Kernel(ABC):
    """One running kernel. Its reader drains messages at all times, and passes them to `deliver`."""

    is_python = True
    is_ours = True
    """False for a kernel that someone else started. A session then never gives up on it for being stuck."""
    carries_buffers = False
    """Whether a message's binary `buffers` get through, both ways."""
    loses_nothing = False
    """Whether all that it sent arrives even if it crashes, so that silence proves a cell never began."""
    setup: Call[None] | None = None
    """A call to make before the first cell."""
    folder: str | None = None
    """The working folder of a local kernel. A remote one knows its own."""
    shared_folder: str | None = None
    """A folder that both the host and the kernel can write, if there is one."""

    loss: Loss | None = None
    """Set once the kernel, or its state, is gone."""
    _watched: tuple[str, KernelListener] | None = None

    def __init__(self) -> None:
        self.session_id = uuid.uuid4().hex

    def compose(
        self,
        kind: str,
        content: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        parent: Message | None = None,
    ) -> Message:
        return wire.compose(self.session_id, kind, content, metadata, parent)

    def watch(self, request: Message, watcher: KernelListener) -> None:
        """Route the answers to one request. All other messages, such as other clients', are dropped."""
        self._watched = request["header"]["msg_id"], watcher

    def unwatch(self) -> None:
        self._watched = None

    def deliver(self, message: Message) -> None:
        if self._watched is not None and message["parent_header"].get("msg_id") == self._watched[0]:
            self._watched[1].on_message(message)

    def report(self, loss: Loss) -> None:
        """The kernel died, or (`unknown`) it may live on but the running cell's end was missed."""
        if loss.status == "died":
            self.loss = self.loss or loss
        if self._watched is not None:
            self._watched[1].on_loss(self.loss or loss)

    @abstractmethod
    def send(self, channel: Channel, message: Message) -> None:
        """Never blocks or raises. A failure shows as a `report`."""

    @abstractmethod
    async def interrupt(self) -> None:
        """Return once the interrupt has been sent on, so that it cannot hit a later cell. Never raises."""

    @abstractmethod
    async def close(self, *, gently: bool = False) -> None:
        """Release the kernel, and end it if it is ours. `gently` lets it save its open files first."""

    def explain_silence(self) -> Loss | None:
        """Why a stopped cell has not ended, if that is no fault of the cell's: the network is down, say."""
        return None

    async def checkpoint(self, *, force: bool) -> KernelState:
        raise CheckpointError(
            "An exact checkpoint needs a local Python kernel on Linux. Pass exact=False for a copy of the variables."
        )


class KernelState(Protocol):
    """A kernel's saved state."""

    async def start_kernel(self) -> Kernel: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class FileView:
    """How a local session's cells see the files.

    Attributes:
        root: The working folder's real path, for them.
        real_root: The same for the host, or None if the folder exists only inside a sandbox.
        ours: Folders in which langcode and the libraries keep things of their own.
        mounts: For a sandbox, as `_kernel/files/tree.py` describes.
        has_network: Whether a connection can lead anywhere.
    """

    root: str
    real_root: str | None
    ours: list[str]
    mounts: dict[str, str | None] | None = None
    has_network: bool = True


class Watching(Protocol):
    """A process that is told of each write by a backend's kernels, and keeps their journals."""

    on_note: dict[str, Callable[[str], None]]
    """By a journal's folder: who is told of a call that was refused."""

    async def watch(self, kernel: Kernel) -> dict[str, Any] | None:
        """Have a kernel's calls paused. Returns what a journal must be told of it, or None if that cannot be.

        Raises `KernelError` if the kernel is lost meanwhile.
        """

    async def ask(
        self, folder: str, header: dict[str, Any], op: str, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Call a method of a journal's tracker. The answer has its `value`, or an `error`."""

    def send(self, folder: str, header: dict[str, Any], op: str) -> None:
        """As `ask`, without waiting."""


class Backend(ABC):
    """The source of a session's kernels. Its forks share it."""

    sessions = 0
    """How many are using it. The last one closes it."""
    kernelspec: Mapping[str, str] = {"name": "python3", "display_name": "Python 3", "language": "python"}
    """For a notebook's metadata."""
    given_folder: str | None = None
    """The working folder, if it is on this machine and outlives the session."""
    watching: Watching | None = None

    def file_view(self) -> FileView | None:
        """None if only the kernel can reach its files. Call it once a kernel has started."""
        return None

    @abstractmethod
    async def start(self) -> Kernel:
        """A kernel that is ready for a cell. Raises `KernelError`, and leaves nothing behind if cancelled."""

    async def start_own(self) -> Kernel:
        """A kernel for a fork by copy. It is never one that the session attached to."""
        return await self.start()

    async def restart(self, kernel: Kernel) -> Kernel:
        """The user has asked for a fresh kernel in the place of this one."""
        await kernel.close(gently=True)
        return await self.start()

    @abstractmethod
    async def close(self) -> None: ...
