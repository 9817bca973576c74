"""Gives a kernel the variables that a conda environment's own files set: its `activate.d` scripts, and its settings.

`_kernel/activating.py` applies those files, in a process of its own. `_support/kernel_environment.py` sets the
variables that do not depend on them, such as CONDA_PREFIX. `sandbox/activation.py` chooses where the process
runs for a sandboxed session.
"""

from __future__ import annotations

import asyncio
import contextlib
import glob
import json
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import anyio

from langcode._support.kernel_calls import kernel_side
from langcode.errors import KernelError
from langcode.jupyter._backends.local.process import Processes, ensure_folder, launch_arguments, remove_folder

if TYPE_CHECKING:
    import langcode._kernel.activating  # noqa: F401

_SCRIPTS = "etc/conda/activate.d/*.bat" if sys.platform == "win32" else "etc/conda/activate.d/*.sh"
_PATTERNS = ("etc/conda/env_vars.d/*", "conda-meta/state", _SCRIPTS)
"""The files that conda applies, in its order."""
_REPORT_BYTES = 8 << 20
_REMEMBERED = 32


class ActivationError(KernelError):
    """One of a conda environment's scripts failed, or one of its files of variables cannot be read."""


@dataclass(frozen=True)
class Activated:
    """What an environment's files did.

    Attributes:
        changes: The variables that they changed. None means that the variable was removed.
        printed: Whether a script printed anything, as a shell does about a file that it cannot find.
    """

    changes: dict[str, str | None]
    printed: bool = False


_remembered: dict[Hashable, Activated] = {}


@dataclass(frozen=True)
class Conda:
    """The conda environment of a session.

    Attributes:
        prefix: The environment's folder.
        python: Its interpreter.
        before: The variables that its scripts start with.
        overrides: The user's variables. The scripts neither see nor change them, so sessions can share one run.
    """

    prefix: str
    python: str
    before: dict[str, str]
    overrides: dict[str, str]

    def variables(self, activated: Activated) -> dict[str, str]:
        """Return all of a kernel's environment variables."""
        merged = self.before | activated.changes | self.overrides
        return {name: value for name, value in merged.items() if value is not None}

    def files(self) -> list[str]:
        """Return the paths of the files that activation applies."""
        patterns = [os.path.join(glob.escape(self.prefix), os.path.normpath(each)) for each in _PATTERNS]
        return [path for pattern in patterns for path in sorted(glob.glob(pattern, include_hidden=True))]

    async def activate_once(self, run: Callable[[], Awaitable[Activated]], *, confined: bool) -> Activated:
        """Return the result of `run`, which is reused until the environment's files or its packages change.

        A result that came from a sandbox (`confined`) is kept apart from the others, since scripts see less there.
        """
        if not (files := self.files()):
            return Activated({})
        versions = tuple(map(_version_of, [*files, os.path.join(self.prefix, "conda-meta")]))
        key = confined, versions, frozenset(self.before.items())
        activated = _remembered.pop(key, None) or await run()
        _remembered[key] = activated
        if len(_remembered) > _REMEMBERED:
            del _remembered[next(iter(_remembered))]
        return activated

    async def activate(self, processes: Processes) -> Activated:
        """Apply the environment's files in one of `processes`. Whatever a script leaves running is killed.

        Raises:
            ActivationError: If a file could not be applied.
            KernelError: If the time for the kernel's start runs out meanwhile.
        """
        deadline, process = anyio.current_effective_deadline(), processes.new_process()
        ensure_folder(processes.folder, 0o700)
        path = os.path.join(tempfile.mkdtemp(prefix="activation-", dir=processes.folder), "report")
        arguments = launch_arguments(kernel_side.activating.main, path, *self.files())
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(remove_folder, os.path.dirname(path))
            # The file stays open, since a script in a sandbox could put a link or a pipe in its place.
            report = stack.enter_context(open(path, "x+b"))  # noqa: SIM115
            stack.push_async_callback(process.end)
            try:
                await process.spawn([self.python, "-I", "-S", *arguments], self.before, self.prefix)
                await asyncio.shield(process.ended)
            except anyio.get_cancelled_exc_class():
                if anyio.current_time() < deadline:
                    raise
                step = _last_line(report.read(_REPORT_BYTES)).get("file", self.python)
                raise KernelError(
                    f"Activating the conda environment {self.prefix} took longer than startup_timeout. "
                    f"{step} had not ended."
                ) from None
            last = _last_line(report.read(_REPORT_BYTES))
        if isinstance(changes := last.get("changes"), dict) and all(map(_is_change, changes.items())):
            return Activated(changes, bool(last.get("printed")))
        raise ActivationError(
            f"The conda environment {self.prefix} could not be activated, because of "
            f"{last.get('file', 'its Python or its variables')}. Activation {await process.explain_failure()}"
        )


def _version_of(path: str) -> tuple[object, ...]:
    """Return a value that changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:  # Activation will report the broken link.
        return (path,)
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _last_line(report: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(report.splitlines()[-1]))
    except (IndexError, TypeError, ValueError, RecursionError):
        return {}


def _is_change(item: tuple[str, object]) -> bool:
    """Whether a process can be given this name and value."""
    name, value = item
    return bool(name) and "=" not in name and isinstance(value, str | None) and "\0" not in f"{name}{value}"
