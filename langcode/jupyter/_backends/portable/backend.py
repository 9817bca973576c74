"""A session's kernels on Windows, macOS, and a Linux that lacks the supervisor's calls."""

from __future__ import annotations

import sys

from langcode.errors import SandboxError, UsageError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._backends.local.backend import LocalBackend
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.portable.process import host_processes
from langcode.jupyter._backends.portable.ready import KernelKind, take_kernel
from langcode.jupyter._limits import SANDBOX_LIMITS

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
