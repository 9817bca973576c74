"""`Jupyter.install`, which runs as a cell so that its output streams. The cell calls
`_kernel/transfer/packages.py`.
"""

from __future__ import annotations

import importlib.util
import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any

from langcode._support.arguments import Duration, to_seconds
from langcode._support.kernel_calls import KernelCall, kernel_side
from langcode._support.loops import core
from langcode.errors import KernelError, UsageError, WorkspaceError
from langcode.jupyter._backends.interface import Kernel, Message
from langcode.jupyter._output.events import ExecutionResult
from langcode.jupyter._session.cell import Answerer, Cell
from langcode.jupyter._session.session import Session

INSTALL_TIMEOUT = 600_000
_LINES_QUOTED = 20
_NAMED = re.compile(r"[A-Za-z0-9][^@/\\:]*")
_ARCHIVES = (".whl", ".zip", ".gz", ".bz2", ".xz", ".tar", ".tgz")


class Installation(Cell):
    """A cell that installs packages.

    Exported notebooks show it as `%pip install`. We do not run that magic, since it needs pip and hides failures.
    """

    def __init__(
        self, session: Session, packages: Sequence[str | os.PathLike[str]], timeout: Duration | None
    ) -> None:
        self._packages = list(map(_requirement, packages))
        if not self._packages:
            raise UsageError('Name what to install, as in install("seaborn", "polars>=1").')
        if session.kernels.current is not None and not session.kernels.current.is_python:
            raise KernelError("This needs a Python kernel.")
        self._backend: Any = session.backend
        self._host_paths = [_requirement(package) for package in packages if isinstance(package, os.PathLike)]
        self._in_sandbox: KernelCall[None] | None = None
        code, seconds = f"%pip install {shlex.join(self._packages)}", to_seconds(timeout)
        self._install_seconds = None if seconds == math.inf else seconds
        super().__init__(code, session.settings.limits, timeout=self._install_seconds, streamed=True)

    async def run(self, kernel: Kernel, answerer: Answerer | None = None) -> None:
        timer = (
            core.loop.call_later(self._install_seconds, self.stop, "timeout")
            if self._install_seconds
            else None
        )
        try:
            if getattr(self._backend, "sandbox", None) is not None and self._in_sandbox is None:
                with self.waiting():
                    await self._fetch(str(kernel.folder))
            await super().run(kernel, answerer)
        finally:
            if timer is not None:
                timer.cancel()

    async def _fetch(self, root: str) -> None:
        """Download wheels for a sandbox, outside it. Only package names are passed on: a URL could leak the
        sandbox's data.
        """
        texts = [package for package in self._packages if package not in self._host_paths]
        names = [text for text in texts if _NAMED.fullmatch(text) and not text.endswith(_ARCHIVES)]
        folder, left, status = await self._backend.confinement.fetch(
            names, self._host_paths, lambda text: self.fold.feed("stream", {"name": "stdout", "text": text})
        )
        offline = not self._backend.sandbox.network or len(names) == len(texts) + len(left)
        install = kernel_side.transfer.packages.install_in_sandbox
        self._in_sandbox = KernelCall(
            install, texts + left, root, wheels=folder, offline=offline, status=status
        )

    def _request(self, kernel: Kernel) -> Message:
        has_pip = kernel.shared_folder is not None and importlib.util.find_spec("pip")
        host_pip = [sys.executable, "-m", "pip"] if has_pip else None
        call = self._in_sandbox or KernelCall(
            kernel_side.transfer.packages.install, self._packages, kernel.folder, host_pip
        )
        request = super()._request(kernel)
        request["content"] |= {"code": call.as_cell(), "store_history": False}
        return request

    def check(self, result: ExecutionResult) -> ExecutionResult:
        """Return the result of an installation that worked, and raise a `WorkspaceError` for any other."""
        if result.error:
            cause = (
                result.exception.message if result.status == "error" and result.exception else self.trouble
            )
            said = "\n".join(result.stdout.splitlines()[-_LINES_QUOTED:])
            raise WorkspaceError(f"Cannot install {', '.join(self._packages)}. {cause}\n{said}".rstrip())
        return result


def _requirement(package: str | os.PathLike[str]) -> str:
    if isinstance(package, os.PathLike):
        return os.path.abspath(package)
    if not isinstance(package, str) or package.strip()[:1] in ("", "-") or not package.isprintable():
        raise UsageError(
            f'install takes one requirement in each argument, as in install("seaborn", "polars>=1"), and no '
            f"options; not {package!r}. Settings such as PIP_INDEX_URL go in the kernel's environ."
        )
    return package.strip()
