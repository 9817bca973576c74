"""Kernels that are processes on this machine, reached over ZeroMQ."""
# MERGED, was: What the local backends of all systems share.

from __future__ import annotations

import asyncio
import functools
import os
import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import anyio

from langcode._support.kernel_calls import Call, kernel_side
from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._backends.interface import (
    Backend,
    Channel,
    FileView,
    Kernel,
    KernelState,
    Loss,
    Message,
)
from langcode.jupyter._backends.local.options import IPYKERNEL_ARGUMENTS, LocalOptions
from langcode.jupyter._backends.local.process import Ending, Process, remove_folder
from langcode.jupyter._limits import Limits

if TYPE_CHECKING:
    from langcode.jupyter._backends.local.channels import Channels

_ASK_SECONDS = 0.01


class ProcessKernel(Kernel):
    """What all local kernels share. `folder` is for the sockets, and both the host and the kernel can write it."""

    exit_seconds = 1
    """How long a kernel that was asked to exit has before it is killed."""

    def __init__(
        self, process: Process, folder: str, cwd: str, limits: Limits, *, can_encrypt: bool = True
    ) -> None:
        super().__init__()
        self.process, self.shared_folder, self.folder, self.limits = process, folder, cwd, limits
        self._can_encrypt = can_encrypt
        process.ended.add_done_callback(lambda ended: self._on_end(ended.result()))

    @functools.cached_property
    def channels(self) -> Channels:
        """The ZeroMQ sockets, made when first needed. A forked kernel may never need them."""
        from langcode.jupyter._backends.local.channels import Channels

        assert self.shared_folder is not None
        return Channels(self.shared_folder, self.deliver, can_encrypt=self._can_encrypt)

    def apply_limits(self) -> None:
        """Call this once the process exists."""
        if self.limits.memory_bytes is not None:
            self.process.limit_memory(self.limits.memory_bytes)

    def send(self, channel: Channel, message: Message) -> None:
        self.channels.send(channel, message)

    async def interrupt(self) -> None:
        await self.process.interrupt()

    async def close(self, *, gently: bool = False) -> None:
        try:
            with anyio.move_on_after(self.exit_seconds, shield=True):
                if gently and self.loss is None:
                    self.ask_to_exit()
                    await asyncio.shield(self.process.ended)
        finally:
            await self.process.end()
            self._on_end(Ending(None))

    @abstractmethod
    def ask_to_exit(self) -> None:
        """Tell the kernel to run its exit handlers and end."""

    def disconnect(self) -> None:
        """Deliver what has arrived, and close the connections."""
        if "channels" in vars(self):
            self.channels.close()

    def _on_end(self, ending: Ending) -> None:
        self.disconnect()
        cause = f"The kernel {ending}"
        if ending.over_limit:
            limit = f"{(self.limits.memory_bytes or 0) / 2**20:,.0f} MiB (Limits.memory_bytes)"
            cause = f"The kernel was killed for using more than its memory limit of {limit}"
        self.report(Loss(ending.cause or cause, exit_code=ending.code))


class StockKernel(ProcessKernel):
    """A kernel that starts in Jupyter's ordinary way, and so cannot be forked.

    Attributes:
        description: Names the kernel in errors.
        no_fork: Why there are no exact checkpoints, as a sentence.
        interrupts_by_message: Whether it wants a message in the place of a signal.
    """

    exit_seconds = 5  # A whole interpreter shuts down, and only then are open files saved.
    description = "Python"
    no_fork = ""
    interrupts_by_message = False

    async def launch(self, argv: Sequence[str], environment: dict[str, str], cwd: str) -> None:
        """Run the command, with "{connection_file}" filled in, and return once the kernel answers."""
        try:
            argv = [word.replace("{connection_file}", self.channels.file) for word in argv]
            await self.process.spawn(argv, environment, cwd)
            self.channels.connect(("stdin", "iopub", "control", "shell"), self.session_id)
            self.is_python = (await self._greet()).get("implementation") == "ipython"
        except BaseException:
            await self.close()
            raise

    def prepare(self, cwd: str, limits: Limits, preload: Sequence[str]) -> None:
        """Make a kernel that has been launched into a session's own."""
        self.folder, self.limits = cwd, limits
        self.apply_limits()
        if self.is_python:
            self.setup = Call(kernel_side.shell.stock.set_up, list(preload), folder=cwd)

    async def _greet(self) -> dict[str, Any]:
        """Ask for the kernel's description until an answer shows on iopub too, which proves the subscription."""
        while True:
            request, greeting = self.compose("kernel_info_request", {}), _Greeting()
            self.watch(request, greeting)
            self.send("shell", request)
            outcomes: list[asyncio.Future[Any]] = [greeting.info, self.process.ended]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not greeting.was_published:
                await asyncio.sleep(_ASK_SECONDS)
            self.unwatch()
            if self.process.ended.done():
                raise KernelError(f"The kernel ({self.description}) {await self.process.explain_failure()}")
            if greeting.was_published:
                return greeting.info.result()

    async def interrupt(self) -> None:
        if self.interrupts_by_message:
            self.channels.send("control", self.compose("interrupt_request", {}))
        else:
            await super().interrupt()
        # ipykernel does not notice an interrupt during `await` until something wakes its loop.
        self.send("shell", self.compose("kernel_info_request", {}))

    def ask_to_exit(self) -> None:
        self.channels.send("control", self.compose("shutdown_request", {"restart": False}))

    async def checkpoint(self, *, force: bool) -> KernelState:
        raise CheckpointError(self.no_fork)


class _Greeting:
    """Watches the answers to one `kernel_info_request`."""

    def __init__(self) -> None:
        self.info = asyncio.Future[dict[str, Any]]()
        self.was_published = False

    def on_message(self, message: Message) -> None:
        if message["msg_type"] != "kernel_info_reply":
            self.was_published = True
        elif not self.info.done():
            self.info.set_result(message["content"])

    def on_loss(self, loss: Loss) -> None:
        """`_greet` watches the process itself."""


class LocalBackend(Backend):
    """A session's kernels on this machine. `systems.py` chooses the subclass."""

    def __init__(self, options: LocalOptions) -> None:
        self.options, self.sandbox, self.kernelspec = options, options.sandbox, options.kernelspec
        self.given_folder = options.cwd
        self._private_cwd: str | None = None
        self._scratch_folder = ""

    def file_view(self) -> FileView:
        root = os.path.realpath(self.options.cwd or self._private_cwd or "")
        return FileView(root, root, [self._scratch_folder, *self.options.cache_folders])

    async def start(self) -> Kernel:
        try:
            return await self._start()
        except OSError as error:
            raise KernelError(f"A kernel could not be started: {error}") from error

    @abstractmethod
    async def _start(self) -> Kernel:
        """Do the work of `start` in this system's way."""

    def working_folder(self, parent: str) -> str:
        """Return the kernels' working folder, which then exists. A private one is made in `parent`."""
        folder, self._scratch_folder = self.options.cwd or self._private_cwd, parent
        if folder is None:
            folder = self._private_cwd = tempfile.mkdtemp(prefix="work-", dir=parent)
        os.makedirs(folder, exist_ok=True)  # A cell may have removed it.
        return folder

    async def start_stock(
        self,
        process: Process,
        folder: str,
        cwd: str,
        description: str = "",
        environment: dict[str, str] | None = None,
    ) -> Kernel:
        """Start the kernelspec in Jupyter's ordinary way, or else plain ipykernel, which `description` names.

        `process` is yet to be spawned, and `folder` is for the sockets. `environment` replaces that of the options.
        """
        options, spec = self.options, self.options.spec
        can_encrypt = spec is None or "curve" in spec.metadata.get("supported_encryption", ())
        kernel = StockKernel(process, folder, cwd, options.limits, can_encrypt=can_encrypt)
        kernel.description = spec.display_name if spec else description
        kernel.no_fork = (
            "Exact checkpoints need a Python kernel with ipykernel 6.29 or 7.1 to 7.x on Linux, "
            f"and this is {kernel.description}."
        )
        argv = [options.python, *IPYKERNEL_ARGUMENTS, "--HistoryManager.enabled=False"]
        if spec is not None:
            argv = [word.replace("{resource_dir}", spec.resource_dir) for word in spec.argv]
            kernel.interrupts_by_message = spec.interrupt_mode == "message"
        await kernel.launch(argv, environment or options.environment, cwd)
        kernel.prepare(cwd, options.limits, options.preload)
        return kernel

    async def close(self) -> None:
        if self._private_cwd is not None:
            await remove_folder(self._private_cwd)
