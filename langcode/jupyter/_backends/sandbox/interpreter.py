"""What a sandbox must show of the host for an interpreter to run there."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from subprocess import DEVNULL, PIPE

import anyio.to_thread

from langcode.errors import SandboxError

_PARTS_OF_A_PREFIX = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
"""A virtual environment may have been made in a project's own folder, beside its secrets."""
_REMEMBERED = 16

_PROBE = """
import json, site, sys
user_site = [site.getusersitepackages()] if sys.prefix == sys.base_prefix else []
print(json.dumps([sys.executable, [sys.prefix, sys.base_prefix], user_site, sys.path]))
"""


@dataclass
class PythonInstallation:
    """One installation of Python.

    Attributes:
        executable: The program behind any launcher script.
        paths: The files and folders of the installation.
        import_path: Its `sys.path`, which may name other folders too.
        detours: Folders that a path to it enters only to leave by "..". They must exist, but can be empty.
        failed_forks: For each kind of template, the times at which no sandbox could be forked from it.
    """

    executable: str
    paths: list[str]
    import_path: list[str]
    detours: list[str]
    failed_forks: dict[object, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._times = self._read_times()

    def _read_times(self) -> list[int]:
        watched = [self.executable, *(entry for entry in self.import_path if entry.endswith("-packages"))]
        return [os.stat(path).st_mtime_ns for path in watched if os.path.exists(path)]

    @property
    def has_changed(self) -> bool:
        return self._read_times() != self._times


_known: dict[str, PythonInstallation] = {}


async def find_interpreter(python: str) -> PythonInstallation:
    """Ask an interpreter where its parts are. The answer is kept until its packages change."""
    if python in _known and not _known[python].has_changed:
        return _known[python]
    stdout, stderr = await _probe(python)
    try:
        executable, prefixes, paths, import_path = json.loads(stdout)
    except ValueError:
        said = (stdout + stderr).decode(errors="replace").strip()
        raise SandboxError(f"{python} is not a working Python. It said:\n{said}") from None
    for prefix in sorted({*map(without_detours, prefixes), *map(os.path.realpath, prefixes)}):
        is_conda = os.path.isdir(os.path.join(prefix, "conda-meta"))
        paths += [prefix] if is_conda else [os.path.join(prefix, part) for part in _PARTS_OF_A_PREFIX]
    plain = without_detours(executable)
    spelled = [python, executable, *prefixes, *(target for _, target in links_to(plain))]
    detours = [folder for path in spelled for folder in _detours(path)]
    if len(_known) >= _REMEMBERED:
        del _known[next(iter(_known))]
    interpreter = _known[python] = PythonInstallation(plain, paths, import_path, detours)
    return interpreter


async def _probe(python: str) -> tuple[bytes, bytes]:
    # asyncio's own subprocesses fail on langcode's loop once the application has installed uvloop's policy.
    probe = subprocess.Popen(
        [python, "-I", "-c", _PROBE], stdin=DEVNULL, stdout=PIPE, stderr=PIPE, cwd="/", start_new_session=True
    )
    try:
        return await anyio.to_thread.run_sync(probe.communicate, abandon_on_cancel=True)
    finally:
        if probe.returncode is None:  # The group, since a launcher script's child would outlive it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(probe.pid, signal.SIGKILL)


def without_detours(path: str) -> str:
    """Return the path without "..". Later links stay, since a virtual environment's Python is one."""
    head, dots, tail = path.rpartition("/../")
    return os.path.normpath(os.path.join(os.path.realpath(head + dots), tail) if dots else path)


def _detours(path: str) -> Iterator[str]:
    parts = path.split("/")
    for index in range(1, len(parts)):
        if parts[index] == "..":
            yield os.path.normpath("/".join(parts[:index]) or "/")


def links_to(executable: str) -> Iterator[tuple[str, str]]:
    """Yield each link on the way to a program, with the path that it leads to."""
    while os.path.islink(executable):
        target = os.path.join(os.path.dirname(executable), os.readlink(executable))
        yield executable, target
        executable = without_detours(target)
