"""Finding the files that cells wrote after a checkpoint that does not cover files, so that a restore can name them."""

from __future__ import annotations

import contextlib
import uuid

from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode.errors import KernelError
from langcode.jupyter._backends.interface import Backend, Kernel
from langcode.jupyter._report import RestoreReport
from langcode.jupyter._session.checkpoint_state import CheckpointState
from langcode.jupyter._session.kernels import Kernels

_ANSWER_SECONDS = 5
"""A short limit, since users also restore to escape from a kernel that a background thread is blocking."""
_NOT_COVERED = "this checkpoint does not cover files"
_NOT_KNOWN = RestoreReport(
    remaining=(
        "The kernel was lost, so it is not known whether its cells wrote files, which this checkpoint does not cover.",
    )
)


class UncoveredWrites:
    """Has the kernel list the files written since each such checkpoint, and adds them to its `irreversible` report.

    The kernel starts a list only when a cell first runs after the checkpoint. Each list has a random name.
    """

    def __init__(self, kernels: Kernels, backend: Backend) -> None:
        self._kernels, self._backend = kernels, backend
        self._names: dict[CheckpointState, str] = {}
        self._kernel: Kernel | None = None
        self._noted: set[str] = set()
        """The names of the lists that this kernel is keeping."""
        self._has_news = False

    def add(self, state: CheckpointState) -> None:
        self._names[state] = uuid.uuid4().hex

    def remove(self, state: CheckpointState) -> None:
        self._names.pop(state, None)

    async def before_cells(self) -> None:
        if not self._names and not self._noted:
            return
        kernel, names = await self._kernels.ready(), set(self._names.values())
        if kernel is not self._kernel or names != self._noted:
            view = self._backend.file_view()
            ours, is_new = view.ours if view else [], kernel is not self._kernel
            with contextlib.suppress(KernelError):  # `collect` will then report the writes as unknown.
                await self._kernels.call(
                    KernelCall(kernel_side.files.uncovered.begin, [*names], kernel.folder, ours, is_new)
                )
            self._kernel, self._noted = kernel, names
        self._has_news = bool(names)

    async def collect(self) -> None:
        """Fetch the kernel's lists. Call this before the kernel is replaced, and before a restore makes its report."""
        states = {state: name for state, name in self._names.items() if name in self._noted}
        has_news, self._has_news, found = self._has_news, False, {}
        if not has_news or not states:
            return
        if self._kernel is not None and self._kernel is self._kernels.current and self._kernel.loss is None:
            with contextlib.suppress(KernelError):
                root = self._kernel.folder
                found = await self._kernels.call(
                    KernelCall(kernel_side.files.uncovered.collect, root), seconds=_ANSWER_SECONDS
                )
        for state, name in states.items():
            state.irreversible |= _report(found[name]) if name in found else _NOT_KNOWN


def _report(notes: dict[str, list[str]]) -> RestoreReport:
    paths = dict.fromkeys(map(str, notes["paths"]), _NOT_COVERED)
    return RestoreReport(files_left=paths, remaining=tuple(map(str, notes["sentences"])))
