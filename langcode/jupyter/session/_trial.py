"""What is refused while cells run that are sure to be undone, as in a preview or a dry run."""

from __future__ import annotations

import contextlib

from langcode.errors import CheckpointError, KernelError
from langcode.jupyter._report import RestoreReport
from langcode.jupyter.backends._interface import Kernel
from langcode.jupyter.checkpoints.files import SessionFiles
from langcode.jupyter.session._kernels import Kernels
from langcode.jupyter.session._saved import SavedState

_REFUSE = "jupyter.kernel.files.hearing:refuse_connections"


class Guard:
    """Refuses calls of tools that may write, and connections to servers, from `raise_for` until `lower`.

    Attributes:
        state: The checkpoint of the trial that is under way, if one is.
    """

    def __init__(self, kernels: Kernels, files: SessionFiles) -> None:
        self._kernels, self._files = kernels, files
        self.state: SavedState | None = None
        self._refusing_kernel: Kernel | None = None
        """Where the supervisor cannot refuse connections, Python's own are refused in the kernel."""

    async def check(self, code: str, *, force: bool) -> RestoreReport:
        """Refuse code that names a connection to a server. With `force`, return what a restore must then say."""
        if not (await self._kernels.ready()).is_python:
            return RestoreReport()
        try:
            found = await self._kernels.call("jupyter.kernel.databases.servers:named", {"code": code})
        except KernelError as error:
            self._kernels.check_open()
            raise CheckpointError(f"The code has not run, since it could not be checked. {error}") from error
        names = ", ".join(f"`{name}`" for name in found)
        if found and not force:
            raise CheckpointError(
                f"The code has not run. It can reach a connection to a server ({names}), and what it sends there "
                "cannot be taken back. To run it anyway, force it: force=True, or --force on the command line."
            )
        return RestoreReport(
            remaining=(f"What the cells sent through {names} cannot be taken back.",) if found else ()
        )

    async def raise_for(self, state: SavedState) -> None:
        self.state, self._kernels.functions.refuses_writes = state, True
        if state.files is None or not await self._files.refuse_connections(True):
            self._refusing_kernel = await self._kernels.ready()
            await self._kernels.call(_REFUSE, {"refuses": True})

    async def lower(self) -> None:
        """In the session's turn."""
        state, self.state, self._kernels.functions.refuses_writes = self.state, None, False
        kernel, self._refusing_kernel = self._refusing_kernel, None
        with contextlib.suppress(CheckpointError, KernelError):
            if kernel is not None and kernel is self._kernels.current and kernel.loss is None:
                await self._kernels.call(_REFUSE, {"refuses": False})
            elif state is not None:
                await self._files.refuse_connections(False)
