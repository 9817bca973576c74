"""The backend for systems that cannot fork a kernel. It keeps a Python kernel on standby for the next session.

`_kernel/shell/standby.py` is the program that such a kernel runs.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from langcode._support.kernel_calls import kernel_side
from langcode.errors import KernelError, SandboxError, UsageError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._backends.local.options import LocalOptions
from langcode.jupyter._backends.local.process import launch_arguments
from langcode.jupyter._backends.local.process_kernels import LocalBackend, StockKernel
from langcode.jupyter._backends.local.spares import Spares
from langcode.jupyter._backends.portable.supervising import portable_processes
from langcode.jupyter._limits import SANDBOX_LIMITS, Limits

if TYPE_CHECKING:
    import langcode._kernel.shell.standby  # noqa: F401

_LINUX = "Linux with subreapers, which older versions of gVisor lack" if sys.platform == "linux" else "Linux"


@dataclass(frozen=True)
class _StandbyKey:
    """The options that cannot change once a kernel has started. The working folder and the limits still can."""

    python: str
    environment: tuple[tuple[str, str], ...]
    preload: tuple[str, ...]


@dataclass(frozen=True)
class _Standby:
    """A kernel that no session has taken yet.

    Attributes:
        kernel: The kernel, which has started.
        launch_time: When it was launched, by the clock that dates files.
        imported_paths: Its site-packages folders, and the files of the modules that it has preloaded.
    """

    kernel: StockKernel
    launch_time: float
    imported_paths: list[str]

    def is_usable(self) -> bool:
        """Whether the kernel is alive, and no package was installed or preloaded module edited since its launch."""
        try:
            times = [os.stat(path).st_mtime for path in self.imported_paths]
        except OSError:
            return False
        # A file that is dated in the future would otherwise make every kernel look outdated.
        return self.kernel.loss is None and not any(self.launch_time < each <= time.time() for each in times)


async def _launch(key: _StandbyKey) -> _Standby:
    launch_time, processes = time.time(), portable_processes()
    kernel = StockKernel(processes.new_process(), processes.folder, processes.folder, Limits())
    kernel.description = key.python
    report, imported_paths = Path(f"{kernel.channels.file}.sources"), []
    arguments = launch_arguments(
        kernel_side.shell.standby.main, "{connection_file}", str(report), *key.preload
    )
    try:
        await kernel.launch([key.python, *arguments], dict(key.environment), processes.folder)
        with contextlib.suppress(OSError):
            imported_paths = json.loads(report.read_bytes())
    except KernelError:
        _check_for_missing_module(report, key.python)
        raise
    finally:
        report.unlink(missing_ok=True)
    return _Standby(kernel, launch_time, imported_paths)


def _check_for_missing_module(report: Path, python: str) -> None:
    """Raise a `KernelError` with an install command, if the report says that ipykernel could not be imported."""
    try:
        name = json.loads(report.read_bytes())["missing"]
    except (OSError, ValueError, TypeError):
        return
    from langcode._support.install_advice import explain_missing_module

    raise KernelError(explain_missing_module(python, name)) from None


@functools.cache
def _spares(pid: int) -> Spares[_Standby]:
    """Return this process's standby kernels. `pid` is the cache's key: a fork must not take its parent's."""
    return Spares(lambda standby: standby.kernel.close(), after_first_use=True)


class PortableBackend(LocalBackend):
    """Starts stock kernels. Only plain ipykernel is kept on standby: other kernelspecs start when asked for."""

    def __init__(self, options: LocalOptions) -> None:
        if options.sandbox is not None:
            raise SandboxError(
                f"A sandbox needs {_LINUX}. Run langcode in a Linux virtual machine, such as WSL 2, "
                "or use Jupyter.remote() with a server in a container."
            )
        for name in SANDBOX_LIMITS:
            if getattr(options.limits, name) is not None:
                raise UsageError(
                    f"Limits.{name} needs a sandbox, and a sandbox needs Linux. Leave this limit out."
                )
        super().__init__(options)

    async def _start(self) -> Kernel:
        processes = portable_processes()
        options = self.options = await self.options.activated(processes)
        cwd = self.working_folder(processes.folder)
        if options.spec is not None:
            return await self.start_stock(processes.new_process(), processes.folder, cwd)
        # A standby kernel does not know its working folder, so `prepare` imports the modules that are found there.
        installed = tuple(name for name in options.preload if name not in options.preloaded_from(cwd))
        key = _StandbyKey(options.python, tuple(sorted(options.environment.items())), installed)
        spares = _spares(os.getpid())
        kernel = (await spares.take(key, _Standby.is_usable) or await _launch(key)).kernel
        spares.prepare(key, lambda: _launch(key))
        kernel.checkpoint_refusal = (
            f"Exact checkpoints need {_LINUX}. Pass exact=False for a copy of the variables."
        )
        kernel.prepare(cwd, options.limits, options.preload)
        return kernel
