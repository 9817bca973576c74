"""Kernels that are processes on this machine, and the part of their backend that is the same on every system.

A *stock* kernel is one that starts in Jupyter's ordinary way, as a new program with a connection file. The other
kind of local kernel is a fork, in `forked/forks.py`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

import anyio

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import call_user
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
from langcode.jupyter._backends.local.process import Ending, Process, ensure_folder, remove_folder
from langcode.jupyter._limits import Limits

if TYPE_CHECKING:
    from langcode.jupyter._backends.local.channels import Channels

_GREETING_PAUSE_SECONDS = 0.01


class ProcessKernel(Kernel):
    """What stock kernels and forked kernels share. The kernel's sockets go in `shared_folder`."""

    exit_seconds = 1
    """How long a kernel has to exit, after being asked to, before it is killed."""

    def __init__(
        self, process: Process, shared_folder: str, cwd: str, limits: Limits, *, can_encrypt: bool = True
    ) -> None:
        super().__init__()
        self.process, self.shared_folder, self.folder, self.limits = process, shared_folder, cwd, limits
        self._can_encrypt = can_encrypt
        process.ended.add_done_callback(lambda ended: self._on_end(ended.result()))

    @functools.cached_property
    def channels(self) -> Channels:
        """The ZeroMQ sockets. They are made at first use, since a forked kernel may never need them."""
        from langcode.jupyter._backends.local.channels import Channels

        assert self.shared_folder is not None
        return Channels(self.shared_folder, self.deliver, can_encrypt=self._can_encrypt)

    async def prepare_to_answer(self) -> None:
        """Import what `channels` needs, in a thread. On the core loop, that would hold up every other session."""
        if not _import_channels.cache_info().currsize:
            with contextlib.suppress(RuntimeError):  # No thread can be started, so `channels` imports it.
                await call_user(_import_channels)

    def apply_limits(self) -> None:
        """Enforce `Limits.memory_bytes`. The process must have started."""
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
        """Deliver the messages that have already arrived, and close the connections to the kernel."""
        if "channels" in vars(self):  # Reading the property would make the sockets.
            self.channels.close()

    def _on_end(self, ending: Ending) -> None:
        self.disconnect()
        cause = f"The kernel {ending}"
        if ending.over_limit:
            limit = f"{(self.limits.memory_bytes or 0) / 2**20:,.0f} MiB (Limits.memory_bytes)"
            cause = f"The kernel was killed for using more than its memory limit of {limit}"
        self.report(Loss(ending.cause or cause, exit_code=ending.code))


@functools.cache
def _import_channels() -> None:
    import_module("langcode.jupyter._backends.local.channels")


class StockKernel(ProcessKernel):
    """A kernel that starts in Jupyter's ordinary way. It cannot be forked, so it has no exact checkpoints.

    Attributes:
        description: What error messages call this kernel.
        checkpoint_refusal: The message of the error that `checkpoint` raises.
        interrupts_by_message: Whether the kernelspec asks for an `interrupt_request` instead of a signal.
    """

    exit_seconds = 5  # Open files are saved only once the whole interpreter has shut down.
    description = "Python"
    checkpoint_refusal = ""
    interrupts_by_message = False

    async def launch(self, argv: Sequence[str], environment: dict[str, str], cwd: str) -> None:
        """Run the command, with "{connection_file}" filled in, and return once the kernel answers."""
        try:
            await self.prepare_to_answer()
            argv = [word.replace("{connection_file}", self.channels.file) for word in argv]
            await self.process.spawn(argv, environment, cwd)
            self.channels.connect(("stdin", "iopub", "control", "shell"), self.session_id)
            self.is_python = (await self._greet()).get("implementation") == "ipython"
        except BaseException:
            await self.close()
            raise

    def prepare(self, cwd: str, limits: Limits, preload: Sequence[str]) -> None:
        """Give a launched kernel the working folder, limits and imports of the session that will use it."""
        self.folder, self.limits = cwd, limits
        self.apply_limits()
        if self.is_python:
            self.setup = KernelCall(kernel_side.shell.stock.set_up, list(preload), folder=cwd)

    async def _greet(self) -> dict[str, Any]:
        """Wait until the kernel is ready, and return the content of its `kernel_info_reply`.

        A kernel drops its output until our subscription to iopub has reached it. So the request is repeated
        until one of them is answered on iopub too.
        """
        while True:
            request, greeting = self.compose("kernel_info_request", {}), _Greeting()
            self.watch(request, greeting)
            self.send("shell", request)
            outcomes: list[asyncio.Future[Any]] = [greeting.info, self.process.ended]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if not greeting.was_seen_on_iopub:
                await asyncio.sleep(_GREETING_PAUSE_SECONDS)
            self.unwatch()
            if self.process.ended.done():
                raise KernelError(f"The kernel ({self.description}) {await self.process.explain_failure()}")
            if greeting.was_seen_on_iopub:
                return greeting.info.result()

    async def interrupt(self) -> None:
        if self.interrupts_by_message:
            self.channels.send("control", self.compose("interrupt_request", {}))
        else:
            await super().interrupt()
        # ipykernel does not notice an interrupt during `await` until a message wakes its event loop.
        self.send("shell", self.compose("kernel_info_request", {}))

    def ask_to_exit(self) -> None:
        self.channels.send("control", self.compose("shutdown_request", {"restart": False}))

    async def checkpoint(self, *, force: bool) -> KernelState:
        raise CheckpointError(self.checkpoint_refusal)


class _Greeting:
    """Collects the answers to one `kernel_info_request`."""

    def __init__(self) -> None:
        self.info = asyncio.Future[dict[str, Any]]()
        self.was_seen_on_iopub = False

    def on_message(self, message: Message) -> None:
        if message["msg_type"] != "kernel_info_reply":
            self.was_seen_on_iopub = True
        elif not self.info.done():
            self.info.set_result(message["content"])

    def on_loss(self, loss: Loss) -> None:
        """Do nothing, since `StockKernel._greet` waits for the end of the process too."""


class LocalBackend(Backend):
    """Starts a session's kernels on this machine. `systems.py` chooses the subclass."""

    def __init__(self, options: LocalOptions) -> None:
        self.options, self.sandbox, self.kernelspec = options, options.sandbox, options.kernelspec
        self.given_folder = options.cwd
        self._private_cwd: str | None = None
        self._host_folder = ""

    def file_view(self) -> FileView:
        root = os.path.realpath(self.options.cwd or self._private_cwd or "")
        return FileView(root, root, [self._host_folder, *self.options.cache_folders])

    async def start(self) -> Kernel:
        try:
            return await self._start()
        except OSError as error:
            raise KernelError(f"A kernel could not be started: {error}") from error

    @abstractmethod
    async def _start(self) -> Kernel:
        """Start a kernel in this system's way. `start` turns an `OSError` into a `KernelError`."""

    def working_folder(self, host_folder: str) -> str:
        """Make sure that the working folder exists, and return it. A temporary one is made in `host_folder`."""
        self._host_folder = host_folder
        folder = self.options.cwd or self._private_cwd
        if folder is None:
            folder = self._private_cwd = tempfile.mkdtemp(prefix="work-", dir=host_folder)
        ensure_folder(folder)
        return folder

    async def start_stock(
        self,
        process: Process,
        shared_folder: str,
        cwd: str,
        description: str = "",
        environment: dict[str, str] | None = None,
    ) -> Kernel:
        """Start a stock kernel: the session's kernelspec if it has one, and otherwise plain ipykernel.

        Args:
            process: The process to run the kernel in, which has not been spawned yet.
            shared_folder: Where the sockets go.
            cwd: The working folder.
            description: What error messages call the kernel, if there is no kernelspec to name it.
            environment: The kernel's variables. Default: those in the session's options.
        """
        options, spec = self.options, self.options.spec
        can_encrypt = spec is None or "curve" in spec.metadata.get("supported_encryption", ())
        kernel = StockKernel(process, shared_folder, cwd, options.limits, can_encrypt=can_encrypt)
        kernel.description = spec.display_name if spec else description
        kernel.checkpoint_refusal = (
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
