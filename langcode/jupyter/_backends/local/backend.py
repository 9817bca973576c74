"""What the local backends of all systems share."""

from __future__ import annotations

import os
import tempfile
from abc import abstractmethod

from langcode.errors import KernelError
from langcode.jupyter._backends.interface import Backend, FileView, Kernel
from langcode.jupyter._backends.local.kernel import StockKernel
from langcode.jupyter._backends.local.options import IPYKERNEL_ARGUMENTS, LocalOptions
from langcode.jupyter._backends.local.process import Process, remove_folder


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
