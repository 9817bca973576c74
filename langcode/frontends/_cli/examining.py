"""Finding out what works on this machine, by trying each thing in a real kernel."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from langcode.errors import CellTimeoutError, KernelError, LangcodeError
from langcode.jupyter import Jupyter
from langcode.jupyter._limits import Limits
from langcode.jupyter._sandbox import Sandbox

_TIMEOUT = 60_000
_MEMORY_BYTES = 256 << 20

_VERSIONS = (
    "'Python {} with ipykernel {}, at {}'.format(__import__('platform').python_version(), "
    "__import__('ipykernel').__version__, __import__('sys').executable)"
)
_START_DETACHED = """
import subprocess, sys
child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'], start_new_session=True)
"""


@dataclass(frozen=True)
class Finding:
    """The outcome of one trial.

    Attributes:
        name: What was tried.
        works: Whether it worked.
        detail: What was seen. For a failure, that is the cause.
        cure: For a failure, what to do about it, unless `detail` says so already.
    """

    name: str
    works: bool
    detail: str
    cure: str = ""


def examine_local(env: str | None = None) -> Iterator[Finding]:
    """Try local kernels on the interpreter that `env` names. If the first finding fails, there are no more."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:

        def connect(**options: Any) -> Jupyter:
            return Jupyter.local(env, _TIMEOUT, cwd=folder, **options)

        start = _try("local kernels", connect, _describe)
        yield start
        if not start.works:
            return
        yield _try(
            "timeouts",
            connect,
            _interrupt,
            "A cell that times out is killed instead, and loses its variables.",
        )
        yield _try("exact checkpoints", connect, _fork, "Agents and recover=True copy the variables instead.")
        yield _try("checkpoints by copy", connect, _copy, "Check that the temporary folder has space.")
        yield _try(
            "no orphans", connect, _end_descendants, "Run langcode in a container, which ends them all."
        )
        yield _try(
            "memory limits",
            lambda: connect(limits=Limits(memory_bytes=_MEMORY_BYTES)),
            _exceed_memory,
            "Limit the memory of the container or the service instead.",
        )
        yield _try("sandboxes", lambda: connect(sandbox=Sandbox()), _look_outside)


def examine_remote(url: str, token: str | None) -> Iterator[Finding]:
    """Try a kernel on a Jupyter server."""
    yield _try("remote kernels", lambda: Jupyter.remote(url, token, timeout=_TIMEOUT), _describe)


def examine_extras() -> Iterator[Finding]:
    """Say for each of langcode's extras whether its packages are installed."""
    missing: dict[str, list[str]] = {}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # It runs from a bare checkout.
        for requirement in importlib.metadata.requires("langcode") or ():
            # Those with a further condition are for some systems only.
            if found := re.fullmatch(r"([\w.-]+)[^;]*; extra == .([\w-]+).", requirement):
                lacking = missing.setdefault(found[2], [])
                if not any(importlib.metadata.distributions(name=found[1])):
                    lacking.append(found[1])
    missing.pop("all", None)
    if installed := [extra for extra, lacking in missing.items() if not lacking]:
        yield Finding("extras", True, ", ".join(installed))
    for extra, lacking in missing.items():
        if lacking:
            cure = f'In the checkout, run: pip install ".[{extra}]"'
            yield Finding(f"the extra {extra}", False, f"Not installed: {', '.join(lacking)}.", cure)


def _try(
    name: str, connect: Callable[[], Jupyter], trial: Callable[[Jupyter], str], cure: str = ""
) -> Finding:
    try:
        with connect() as jupyter:
            return Finding(name, True, trial(jupyter))
    except (LangcodeError, OSError) as error:
        return Finding(name, False, str(error), cure)


def _describe(jupyter: Jupyter) -> str:
    return str(jupyter.evaluate(_VERSIONS))


def _interrupt(jupyter: Jupyter) -> str:
    with contextlib.suppress(CellTimeoutError):
        jupyter.run_cell("kept = 1; import time; time.sleep(30)", 500)
    if jupyter.run_cell("kept").error:
        raise KernelError("An interrupt did not reach a sleeping cell.")
    return "A sleeping cell was interrupted, and kept its variables."


def _fork(jupyter: Jupyter) -> str:
    jupyter.run_cell("numbers = (n for n in range(3))")  # No copy can keep a generator.
    with jupyter.checkpoint() as point:
        jupyter.run_cell("next(numbers)")
        jupyter.restore(point)
    if jupyter.evaluate("list(numbers)") != [0, 1, 2]:
        raise KernelError("A restored kernel did not have the checkpoint's state.")
    return "A live kernel was forked and restored."


def _copy(jupyter: Jupyter) -> str:
    jupyter.run_cell("rows = [1, 2]")
    with tempfile.TemporaryDirectory() as folder:
        jupyter.save(os.path.join(folder, "trial.state"))
        jupyter.run_cell("rows.clear()")
        jupyter.load(os.path.join(folder, "trial.state"))
    if jupyter.evaluate("rows") != [1, 2]:
        raise KernelError("A variable did not come back from its copy.")
    return "Variables were saved and loaded."


def _end_descendants(jupyter: Jupyter) -> str:
    jupyter.run_cell(_START_DETACHED)
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(jupyter.evaluate("child.pid"))
        jupyter.close()
        if child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
            child.kill()
            raise KernelError("A process that a cell had started outlived its session.")
    return "A detached process ended with its session."


def _exceed_memory(jupyter: Jupyter) -> str:
    if jupyter.run_cell(f"import time; data = b'x' * {_MEMORY_BYTES}; time.sleep(5)").status != "died":
        raise KernelError("A kernel went over its limit unnoticed.")
    return f"A kernel was killed at {_MEMORY_BYTES >> 20} MiB."


def _look_outside(jupyter: Jupyter) -> str:
    with tempfile.NamedTemporaryFile() as file:
        if jupyter.evaluate(f"__import__('os').path.exists({file.name!r})"):
            raise KernelError("A sandboxed kernel saw a file of the host's.")
    return "A sandboxed kernel ran, and could not see a file of the host's."
