"""Python kernels that are started before anyone asks, since without a fork a start takes a second or more."""
# MERGED, was: A session's kernels on Windows, macOS, and a Linux that lacks the supervisor's calls.

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import anyio

from langcode import _kernel as kernel_side
from langcode._support.loops import core
from langcode.errors import KernelError, SandboxError, UsageError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.local.process_kernels import LocalBackend, StockKernel
from langcode.jupyter._backends.portable.supervising import host_processes
from langcode.jupyter._limits import SANDBOX_LIMITS, Limits

MAX_READY = 2
"""One kernel is kept ready for each of this many kinds. The least recently used kind makes way."""

_LAUNCHER = str(Path(kernel_side.__file__).with_name("launch.py"))


@dataclass(frozen=True)
class KernelKind:
    """All that is fixed once a kernel has started. The working folder and the limits are not."""

    python: str
    environment: tuple[tuple[str, str], ...]
    preload: tuple[str, ...]


class _Start:
    """One kernel, from its launch until a session takes it."""

    def __init__(self, kind: KernelKind) -> None:
        self._began = time.time()
        self._sources: list[str] = []
        self._launching = core.spawn(self._launch(kind))
        self._launching.add_done_callback(
            lambda task: task.cancelled() or task.exception()
        )  # Nobody may ask.

    async def _launch(self, kind: KernelKind) -> StockKernel:
        processes = host_processes()
        kernel = StockKernel(processes.new_process(), processes.folder, processes.folder, Limits())
        kernel.description = kind.python
        report = Path(f"{kernel.channels.file}.sources")
        argv = [kind.python, _LAUNCHER, "shell.standby", "{connection_file}", str(report), *kind.preload]
        try:
            await kernel.launch(argv, dict(kind.environment), processes.folder)
            with contextlib.suppress(OSError):
                self._sources = json.loads(report.read_bytes())
        finally:
            report.unlink(missing_ok=True)
        return kernel

    async def kernel(self) -> StockKernel:
        try:
            return await asyncio.shield(self._launching)
        except BaseException:
            await self.discard()
            raise

    def is_outdated(self) -> bool:
        """Whether packages have been installed, or a preloaded module edited, since the launch."""
        try:
            return any(self._began < os.stat(path).st_mtime <= time.time() for path in self._sources)
        except OSError:
            return True

    async def discard(self) -> None:
        self._launching.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._launching])
            if not self._launching.cancelled() and self._launching.exception() is None:
                await self._launching.result().close()


_ready: dict[int, dict[KernelKind, _Start]] = {}
"""By the host's process id, so that a fork of the host leaves its parent's alone."""


async def take_kernel(kind: KernelKind) -> StockKernel:
    """Return a kernel that has run no cell, and start the next one of its kind."""
    ready, kernel = _ready.setdefault(os.getpid(), {}), None
    if start := ready.pop(kind, None):
        with contextlib.suppress(KernelError, OSError):  # What was wrong then may have been put right since.
            kernel = await start.kernel()
        if kernel is not None and (kernel.loss is not None or start.is_outdated()):
            await start.discard()
            kernel = None
    kernel = kernel or await _Start(kind).kernel()
    if kind not in ready:
        ready[kind] = _Start(kind)
    while len(ready) > MAX_READY:
        core.spawn(ready.pop(next(iter(ready))).discard())
    return kernel


_LINUX = "Linux with subreapers, which older versions of gVisor lack" if sys.platform == "linux" else "Linux"


class PortableBackend(LocalBackend):
    """Takes Python kernels from those that are kept ready, and starts a kernelspec's when asked."""

    def __init__(self, options: LocalOptions) -> None:
        if options.sandbox is not None:
            raise SandboxError(
                f"A sandbox needs {_LINUX}. Run langcode in a Linux virtual machine, such as WSL 2, "
                "or use Jupyter.remote() with a server in a container."
            )
        for name in SANDBOX_LIMITS:
            if getattr(options.limits, name) is not None:
                raise UsageError(f"Limits.{name} needs a sandbox, and so Linux.")
        super().__init__(options)

    async def _start(self) -> Kernel:
        options, processes = self.options, host_processes()
        cwd = self.working_folder(processes.folder)
        if options.spec is not None:
            return await self.start_stock(processes.new_process(), processes.folder, cwd)
        installed = tuple(name for name in options.preload if name not in options.preloaded_from(cwd))
        kernel = await take_kernel(
            KernelKind(options.python, tuple(sorted(options.environment.items())), installed)
        )
        kernel.no_fork = f"Exact checkpoints need {_LINUX}. Pass exact=False for a copy of the variables."
        kernel.prepare(cwd, options.limits, options.preload)
        return kernel
