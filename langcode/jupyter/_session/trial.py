"""Refusing what no restore could undo, during a trial: a preview or a dry run, whose cells will certainly be
undone.
"""

from __future__ import annotations

import contextlib

from langcode._support.kernel_calls import KernelCall, QuickCalls, kernel_side
from langcode.errors import CheckpointError, Hazard, KernelError
from langcode.jupyter._backends.interface import Kernel
from langcode.jupyter._checkpoints.journaled import SessionFiles
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.kernels import Kernels


class TrialGuard:
    """Between `start` and `stop`, refuses new connections and calls of exposed functions that may write.

    Attributes:
        state: The checkpoint of the trial that is under way, if there is one.
    """

    def __init__(self, kernels: Kernels, files: SessionFiles) -> None:
        self._kernels, self._files = kernels, files
        self.state: CheckpointState | None = None
        self._refusing_kernel: Kernel | None = None
        """The kernel that was told to refuse connections itself, because no supervisor watches its system calls."""

    async def check(self, code: str, *, force: bool) -> RestoreReport:
        """Raise `CheckpointError` if the code can reach an open connection to a server.

        With `force`, return a report instead, which says that what it sends cannot be taken back.
        """
        if not (await self._kernels.ready()).is_python:
            return RestoreReport()
        # What is loaded after the trial's checkpoint is lost in its restore, and so would be loaded for every trial.
        loading = QuickCalls([KernelCall.importing([kernel_side.changes.variables])])
        try:
            found = await loading.call(
                self._kernels.call, KernelCall(kernel_side.databases.servers.named, code)
            )
        except KernelError as error:
            self._kernels.check_open()
            raise CheckpointError(f"The code has not run, since it could not be checked. {error}") from error
        names = ", ".join(f"`{name}`" for name in found)
        if found and not force:
            raise CheckpointError(
                f"The code has not run. It can reach a connection to a server ({names}), and what it sends there "
                "cannot be taken back. To run it anyway, force it: force=True, or --force on the command line.",
                hazards=[Hazard("connection", f"`{name}` holds a connection to a server") for name in found],
            )
        return RestoreReport(
            remaining=(f"What the cells sent through {names} cannot be taken back.",) if found else ()
        )

    async def start(self, state: CheckpointState) -> None:
        functions = self._kernels.functions
        self.state, functions.refuses_writes, functions.has_refused = state, True, False
        if state.files is not None and self._files.is_watched:
            await self._files.refuse_connections(True)
        else:
            self._refusing_kernel = await self._kernels.ready()
            await self._kernels.call(KernelCall(kernel_side.files.audit_hook.refuse_connections, True))

    async def stop(self) -> None:
        """Stop refusing, and note on the checkpoint whether anything was refused. The caller must have the turn."""
        if (state := self.state) is None:
            return
        functions, kernel = self._kernels.functions, self._refusing_kernel
        self.state, self._refusing_kernel, functions.refuses_writes = None, None, False
        state.was_refused |= functions.has_refused
        with contextlib.suppress(CheckpointError, KernelError):
            if kernel is None:
                state.was_refused |= await self._files.refuse_connections(False)
            elif kernel is self._kernels.current and kernel.loss is None:
                state.was_refused |= bool(
                    await self._kernels.call(
                        KernelCall(kernel_side.files.audit_hook.refuse_connections, False)
                    )
                )
