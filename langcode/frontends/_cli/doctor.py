"""`langcode doctor`, which finds out what works on this machine by trying each feature in a real kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import os
import platform
import re
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from langcode.errors import CellTimeoutError, KernelError, LangcodeError

if TYPE_CHECKING:
    from langcode.jupyter import Jupyter

_NAME_COLUMNS = 22
_TIMEOUT = 60_000
_MEMORY_BYTES = 256 << 20
_LABELS = {True: "ok", False: "NO", None: "--"}
_MODEL_VARIABLES = ("LANGCODE_MODEL", "OPENAI_API_KEY", "OPENAI_BASE_URL")

_VERSIONS = (
    "'Python {} with ipykernel {}, at {}'.format(__import__('platform').python_version(), "
    "__import__('ipykernel').__version__, __import__('sys').executable)"
)
_START_DETACHED = """
import subprocess, sys
child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'], start_new_session=True)
"""


@dataclasses.dataclass(frozen=True)
class Finding:
    """Whether one feature works.

    Attributes:
        name: The feature.
        works: True if it worked, and False for a fault. None if it is optional and not set up, or is for
            another system.
        detail: What happened. For a failure, this is the cause.
        cure: What to do about a failure. It is empty if `detail` says that already.
    """

    name: str
    works: bool | None
    detail: str
    cure: str = ""


def doctor(
    env: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Check this Python executable or virtual environment, instead of langcode's own.",
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url",
            metavar="URL",
            help="Also check this Jupyter server. Put its token in the environment variable JUPYTER_TOKEN.",
        ),
    ] = None,
    json_lines: Annotated[bool, typer.Option("--json", help="Print each finding as a line of JSON.")] = False,
) -> None:
    """Check which of langcode's features work on this machine, and say how to fix the others.

    "NO" marks a fault. "--" marks something that is optional and not set up, or that is for another system.

    The exit code is 2 if a kernel cannot be started, on this machine or at --url.
    """
    if not json_lines:
        print(f"Python {platform.python_version()} on {platform.system()} {platform.release()}\n", flush=True)
    remote = examine_remote(url, os.environ.get("JUPYTER_TOKEN")) if url else ()
    failed = set()
    for finding in itertools.chain(examine_local(env), remote, examine_model(), examine_packages()):
        if json_lines:
            print(json.dumps(dataclasses.asdict(finding)), flush=True)
        else:
            head = f"{_LABELS[finding.works]}  {finding.name:<{_NAME_COLUMNS}}"
            text = textwrap.indent(f"{finding.detail}\n{finding.cure}".strip(), " " * len(head))
            print(head + text.lstrip(), flush=True)
        if finding.works is False:
            failed.add(finding.name)
    if failed & {"local kernels", "remote kernels"}:
        raise typer.Exit(2)


def examine_local(env: str | None = None) -> Iterator[Finding]:
    """Try each feature of local kernels, with the Python that `env` names. Stop if no kernel starts."""
    from langcode.jupyter import Jupyter, Limits, Sandbox

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:

        def connect(**options: Any) -> Jupyter:
            return Jupyter.local(env, _TIMEOUT, cwd=folder, **options)

        start = _try("local kernels", connect, _probe_versions)
        yield start
        if not start.works:
            return
        yield _try(
            "timeouts",
            connect,
            _probe_timeout,
            "When a cell times out, its kernel is killed instead, and the variables are lost.",
        )
        instead = "Agents and recover=True copy the variables instead."
        yield _linux_only(_try("exact checkpoints", connect, _probe_fork, instead))
        yield _try("checkpoints by copy", connect, _probe_copy, "Check that the temporary folder has space.")
        yield _try(
            "no orphans",
            connect,
            _probe_orphans,
            "Run langcode in a container, so that such processes end with it.",
        )
        yield _try(
            "memory limits",
            lambda: connect(limits=Limits(memory_bytes=_MEMORY_BYTES)),
            _probe_memory_limit,
            "Limit the memory of the container or the service instead.",
        )
        yield _linux_only(_try("sandboxes", lambda: connect(sandbox=Sandbox()), _probe_sandbox))


def examine_remote(url: str, token: str | None) -> Iterator[Finding]:
    """Try to start a kernel on a Jupyter server."""
    from langcode.jupyter import Jupyter

    yield _try("remote kernels", lambda: Jupyter.remote(url, token, timeout=_TIMEOUT), _probe_versions)


def examine_model() -> Iterator[Finding]:
    """Say whether the model that the environment names has its packages and its key. No request is made."""
    from langcode.models import as_model

    if not any(map(os.environ.get, _MODEL_VARIABLES)):
        cure = "To use them, set LANGCODE_MODEL to a model's name, and set its provider's API key."
        yield Finding("model", None, "No model is set up. Only agents need one.", cure)
        return
    try:
        model = as_model(None)
        model.check_key()
    except LangcodeError as error:
        yield Finding("model", False, str(error))
    else:
        yield Finding("model", True, f"{model.name} is set up. No request was made to it.")


def examine_packages() -> Iterator[Finding]:
    """Say which of langcode's extras are installed, and name any package that it always needs but lacks."""
    from langcode._support.install_advice import advise_extra

    missing = _missing_packages()
    missing.pop("all", None)
    if lacking := missing.pop("", None):
        yield Finding("dependencies", False, f"Not installed: {', '.join(lacking)}.", advise_extra(""))
    if installed := [extra for extra, lacking in missing.items() if not lacking]:
        yield Finding("extras", True, ", ".join(installed))
    if others := [extra for extra, lacking in missing.items() if lacking]:
        cure = f"Take {others[0]} as an example. {advise_extra(others[0])}"
        yield Finding("optional extras", None, f"Not installed: {', '.join(others)}.", cure)


def _missing_packages() -> dict[str, list[str]]:
    """Return, for each extra, its packages that are not installed. The key "" is for those that are always needed."""
    missing: dict[str, list[str]] = {}
    # There is no metadata if langcode runs from a checkout without being installed.
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for requirement in importlib.metadata.requires("langcode") or ():
            # This skips a requirement that has any other condition, since that is for some systems only.
            if found := re.fullmatch(r"([\w.-]+)[^;]*(?:; extra == .([\w-]+).)?", requirement):
                lacking = missing.setdefault(found[2] or "", [])
                if not any(importlib.metadata.distributions(name=found[1])):
                    lacking.append(found[1])
    return missing


def _linux_only(finding: Finding) -> Finding:
    """On another system, nothing is wrong if this feature does not work."""
    return finding if finding.works or sys.platform == "linux" else dataclasses.replace(finding, works=None)


def _try(
    name: str, connect: Callable[[], Jupyter], probe: Callable[[Jupyter], str], cure: str = ""
) -> Finding:
    """Run a probe in a new session. A probe returns a sentence on what worked, or raises an error."""
    try:
        with connect() as jupyter:
            return Finding(name, True, probe(jupyter))
    except (LangcodeError, OSError) as error:
        return Finding(name, False, str(error), cure)


def _probe_versions(jupyter: Jupyter) -> str:
    return str(jupyter.evaluate(_VERSIONS))


def _probe_timeout(jupyter: Jupyter) -> str:
    with contextlib.suppress(CellTimeoutError):
        jupyter.run_cell("kept = 1; import time; time.sleep(30)", 500)
    if jupyter.run_cell("kept").error:
        raise KernelError("An interrupt did not reach a sleeping cell.")
    return "A sleeping cell was interrupted, and kept its variables."


def _probe_fork(jupyter: Jupyter) -> str:
    jupyter.run_cell("numbers = (n for n in range(3))")  # Only a fork can restore a generator.
    with jupyter.checkpoint() as point:
        jupyter.run_cell("next(numbers)")
        jupyter.restore(point)
    if jupyter.evaluate("list(numbers)") != [0, 1, 2]:
        raise KernelError("A restored kernel did not have the checkpoint's state.")
    return "A live kernel was forked and restored."


def _probe_copy(jupyter: Jupyter) -> str:
    jupyter.run_cell("rows = [1, 2]")
    with tempfile.TemporaryDirectory() as folder:
        jupyter.save(os.path.join(folder, "probe.state"))
        jupyter.run_cell("rows.clear()")
        jupyter.load(os.path.join(folder, "probe.state"))
    if jupyter.evaluate("rows") != [1, 2]:
        raise KernelError("A variable that was saved and loaded did not have its saved value.")
    return "Variables were saved and loaded."


def _probe_orphans(jupyter: Jupyter) -> str:
    import psutil

    jupyter.run_cell(_START_DETACHED)
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(jupyter.evaluate("child.pid"))
        jupyter.close()
        if child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
            child.kill()
            raise KernelError("A process that a cell had started outlived its session.")
    return "A background process that a cell had started was ended with its session."


def _probe_memory_limit(jupyter: Jupyter) -> str:
    if jupyter.run_cell(f"import time; data = b'x' * {_MEMORY_BYTES}; time.sleep(5)").status != "died":
        raise KernelError("A kernel went over its memory limit, and was not killed.")
    return f"A kernel was killed when it went over its limit of {_MEMORY_BYTES >> 20} MiB."


def _probe_sandbox(jupyter: Jupyter) -> str:
    with tempfile.NamedTemporaryFile() as file:
        if jupyter.evaluate(f"__import__('os').path.exists({file.name!r})"):
            raise KernelError("A sandboxed kernel could see a file outside its sandbox.")
    return "A sandboxed kernel ran, and could not see a file outside its sandbox."
