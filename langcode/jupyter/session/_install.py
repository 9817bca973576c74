"""`install`, as a cell. `kernel/workspace/packages.py` is what it runs."""

from __future__ import annotations

import importlib.util
import math
import os
import shlex
import sys
from collections.abc import Sequence

from langcode._durations import Duration, to_seconds
from langcode.errors import KernelError, UsageError, WorkspaceError
from langcode.jupyter._inject import expression
from langcode.jupyter.backends._interface import Kernel, Message
from langcode.jupyter.output._events import ExecutionResult
from langcode.jupyter.session._cell import Cell
from langcode.jupyter.session._session import Session

INSTALL_TIMEOUT = 600_000
_LINES_QUOTED = 20


class Installation(Cell):
    """The transcript shows it as `%pip install`. That magic itself needs pip, and hides a failure."""

    def __init__(
        self, session: Session, packages: Sequence[str | os.PathLike[str]], timeout: Duration | None
    ) -> None:
        self._packages = list(map(_requirement, packages))
        if not self._packages:
            raise UsageError('Name what to install, as in install("seaborn", "polars>=1").')
        if getattr(session.backend, "sandbox", None) is not None:
            raise WorkspaceError(
                "A sandboxed kernel cannot install packages, since its environment is read-only. "
                "Install them from a session without a sandbox, or pass env= an environment that has them."
            )
        if session.kernel is not None and not session.kernel.is_python:
            raise KernelError("This needs a Python kernel.")
        code, seconds = f"%pip install {shlex.join(self._packages)}", to_seconds(timeout)
        seconds = None if seconds == math.inf else seconds
        super().__init__(code, session.settings.limits, timeout=seconds, streamed=True)

    def _request(self, kernel: Kernel) -> Message:
        has_pip = kernel.folder is not None and importlib.util.find_spec("pip")
        host_pip = [sys.executable, "-m", "pip"] if has_pip else None
        arguments = {"packages": self._packages, "root": kernel.folder, "host_pip": host_pip}
        call = expression("jupyter.kernel.workspace.packages:install", arguments, with_sources=True)
        request = super()._request(kernel)
        request["content"] |= {"code": f"{call} and None", "store_history": False}
        return request

    def check(self, result: ExecutionResult) -> ExecutionResult:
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
