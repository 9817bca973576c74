"""What a session needs from a backend and from the backend's kernels."""

from __future__ import annotations

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, Protocol

from langcode._support.kernel_calls import KernelCall
from langcode.errors import CheckpointError

Message = dict[str, Any]
"""A Jupyter message. A message from a kernel may have only `msg_type`, `parent_header` and `content`."""

Channel = Literal["shell", "stdin"]


@dataclass(frozen=True)
class Loss:
    """Why the kernel will never report the end of the running cell.

    Attributes:
        cause: A sentence without its full stop, such as "The kernel died of SIGSEGV".
        status: "died" if the kernel is gone. "unknown" if it may still be alive, but its messages were missed.
        exit_code: The exit code of the kernel's process, if it is known.
    """

    cause: str
    status: Literal["died", "unknown"] = "died"
    exit_code: int | None = None


class KernelListener(Protocol):
    """Receives the kernel's answers to one request. See `Kernel.watch`."""

    def on_message(self, message: Message) -> None: ...

    def on_loss(self, loss: Loss) -> None: ...


Onlooker = Callable[[Message, KernelListener | None], None]
"""Sees every message of a kernel, with the listener that is about to get it, if there is one."""


class Kernel(ABC):
    """One running kernel.

    A subclass reads the kernel's messages all the time, even between cells, and passes each to `deliver`.
    """

    is_python = True
    is_ours = True
    """False for a kernel that another program started. A session never replaces such a kernel for being stuck."""
    carries_buffers = False
    """Whether a message's binary `buffers` get through, in both directions."""
    loses_nothing = False
    """Whether every message arrives even if the kernel crashes. If so, a cell that sent nothing never began."""
    asks_for_stdin = True
    """False if the kernel reads a cell's `stdin` from the request, and so never has to ask for a line of it."""
    setup: KernelCall[None] | None = None
    """A call that the session must make before the first cell."""
    folder: str | None = None
    """The working folder of a local kernel. None for a remote kernel, which has to be asked."""
    shared_folder: str | None = None
    """A folder that both the host and the kernel can write, if there is one."""

    onlooker: Onlooker | None = None

    loss: Loss | None = None
    """Set once the kernel has died or has lost its variables."""
    _watched: tuple[str, KernelListener] | None = None
    """The id of the request whose answers are wanted, and the listener that gets them."""

    def __init__(self) -> None:
        self.session_id = uuid.uuid4().hex

    def compose(
        self,
        kind: str,
        content: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        parent: Message | None = None,
    ) -> Message:
        """Build a message of the type `kind`, such as "execute_request". `parent` is the message that it answers.

        jupyter_client's `Session.msg` does the same job. But every cell needs a message, and the host of a forked
        kernel would otherwise have no need for that slow import.
        """
        header = {
            "msg_id": os.urandom(16).hex(),
            "msg_type": kind,
            "session": self.session_id,
            "username": "langcode",
            "date": datetime.now(UTC).isoformat(),
            "version": "5.3",
        }
        parent_header = parent.get("header", {}) if parent else {}
        return {
            "header": header,
            "parent_header": parent_header,
            "metadata": metadata or {},
            "content": content,
        }

    def watch(self, request: Message, watcher: KernelListener) -> None:
        """Pass the answers to `request` to `watcher`. All other messages, such as other clients', are dropped."""
        self._watched = request["header"]["msg_id"], watcher

    def unwatch(self) -> None:
        self._watched = None

    def deliver(self, message: Message) -> None:
        """Pass a message from the kernel to the listener, if it answers the watched request."""
        listener = None
        if self._watched is not None and message["parent_header"].get("msg_id") == self._watched[0]:
            listener = self._watched[1]
        if self.onlooker is not None:
            self.onlooker(message, listener)
        if listener is not None:
            listener.on_message(message)

    def report(self, loss: Loss) -> None:
        """Tell the listener that its request will get no more answers. The first death is kept in `self.loss`."""
        if loss.status == "died":
            self.loss = self.loss or loss
        if self._watched is not None:
            self._watched[1].on_loss(self.loss or loss)

    async def prepare_to_answer(self) -> None:  # noqa: B027
        """Do the slow part of getting ready for a cell that may send input requests."""

    @abstractmethod
    def send(self, channel: Channel, message: Message) -> None:
        """Send a message to the kernel. This never blocks or raises: a failure goes to `report`."""

    @abstractmethod
    async def interrupt(self) -> None:
        """Interrupt the running cell. This never raises.

        It returns only once the interrupt has been sent, so that the interrupt cannot hit a later cell.
        """

    @abstractmethod
    async def close(self, *, gently: bool = False) -> None:
        """Disconnect, and end the kernel if `is_ours`. With `gently`, it may first save its open files."""

    def explain_silence(self) -> Loss | None:
        """Say why an interrupted cell has not ended, if the cause lies outside it, such as a network outage."""
        return None

    async def checkpoint(self, *, force: bool) -> KernelState:
        """Take an exact checkpoint, or raise `CheckpointError`. With `force`, hazards do not prevent it."""
        raise CheckpointError(
            "An exact checkpoint needs a local Python kernel on Linux. Pass exact=False for a copy of the variables."
        )


class KernelState(Protocol):
    """The kernel's part of a checkpoint. Any number of new kernels can start from it."""

    is_at_rest: bool
    """Whether nothing ran in the background when it was taken: no asyncio task, and no hazard that `force` allows."""

    async def start_kernel(self) -> Kernel: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class FileView:
    """How the cells of a local session see the files. In a sandbox, their paths can differ from the host's.

    Attributes:
        root: The real path of the working folder, as cells see it.
        real_root: The same folder's path on the host, or None if the folder exists only inside a sandbox.
        ours: Folders in which langcode and other libraries keep their own files, such as sockets and caches.
        mounts: For a sandbox, where each of its folders is on the host. `_kernel/files/tree.py` has the format.
        has_network: Whether cells can connect to anything outside their sandbox.
    """

    root: str
    real_root: str | None
    ours: list[str]
    mounts: dict[str, str | None] | None = None
    has_network: bool = True


class Watching(Protocol):
    """A connection to the process that hears of each file write by a backend's kernels, and keeps their journals.

    In these methods, `folder` is the folder in which a journal is stored, and identifies that journal. `header`
    has the settings with which to open the journal, if it is not open yet.
    """

    on_note: dict[str, Callable[[str], None]]
    """For each journal's folder, a function that is given the explanation when a cell's system call is refused."""

    async def watch(self, kernel: Kernel) -> dict[str, Any] | None:
        """Have each of the kernel's writes paused until the journal has recorded what the write will replace.

        Returns:
            What a journal must know about the kernel, or None if this kernel's writes cannot be watched.

        Raises:
            KernelError: If the kernel dies meanwhile.
        """

    async def ask(
        self, folder: str, header: dict[str, Any], op: str, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Call the method named `op` on the object that keeps a journal. The answer has a `value` or an `error`."""

    def send(self, folder: str, header: dict[str, Any], op: str) -> None:
        """Make the same call as `ask`, without arguments, and do not wait for the answer."""


class Backend(ABC):
    """The source of a session's kernels. A session shares its backend with its forks."""

    sessions = 0
    """How many sessions use this backend. The last one to end closes it."""
    kernelspec: Mapping[str, str] = {"name": "python3", "display_name": "Python 3", "language": "python"}
    """The kernel's name and language, for a notebook's metadata."""
    given_folder: str | None = None
    """The working folder, if it is on this machine and outlives the session."""
    watching: Watching | None = None
    """None if this backend cannot learn of file writes as they happen."""

    def file_view(self) -> FileView | None:
        """Describe the cells' files, or return None if the host cannot reach them. A kernel must have started."""
        return None

    @abstractmethod
    async def start(self) -> Kernel:
        """Return a kernel that is ready for a cell, or raise `KernelError`. If cancelled, leave nothing behind."""

    async def start_own(self) -> Kernel:
        """Start a new kernel, even if `start` would attach to an existing one. A fork by copy needs this."""
        return await self.start()

    async def restart(self, kernel: Kernel) -> Kernel:
        """Replace `kernel` with a fresh one, because the user has asked for a restart."""
        await kernel.close(gently=True)
        return await self.start()

    @abstractmethod
    async def close(self) -> None:
        """Release what the kernels shared, such as their sandbox or their temporary working folder."""
