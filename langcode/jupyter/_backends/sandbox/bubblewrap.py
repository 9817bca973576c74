"""Which files a sandbox sees, and the bubblewrap command that shows them.

Every sandbox sees the system's libraries and one installation of Python, read-only. `running.py` adds the rest.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE

import anyio.to_thread

from langcode._kernel.files.tree import is_within
from langcode._support.launching import LAUNCHER
from langcode.errors import SandboxError

Mount = tuple[str, ...]
"""bubblewrap's arguments for one mount, such as `("--ro-bind", source, path)`. The last is the path in the sandbox."""

_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/var/cache/fontconfig")
_SHOWN_IN_ETC = """
    alternatives fonts ld.so.cache localtime timezone passwd group nsswitch.conf mime.types matplotlibrc os-release
    ld.so.conf ld.so.conf.d ssl/certs ssl/openssl.cnf pki/ca-trust pki/tls/certs protocols services
"""
_SHOWN_IN_PREFIX = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
"""Only these parts of a virtual environment are shown, since it may share its folder with a project's secrets."""

_PRINT_PATHS = """
import json, site, sys
user_site = [site.getusersitepackages()] if sys.prefix == sys.base_prefix else []
print(json.dumps([sys.executable, [sys.prefix, sys.base_prefix], user_site, sys.path]))
"""
_INSTALLATIONS_REMEMBERED = 16


@dataclass
class PythonInstallation:
    """What a sandbox must show for one interpreter to run in it.

    Attributes:
        executable: The real interpreter, even if the user named a launcher script such as pyenv's.
        paths: The files and folders of the installation.
        import_path: Its `sys.path`, which may also name folders outside `paths`.
        detours: Folders that a path to the interpreter enters and then leaves by "..", such as /opt/a in
            /opt/a/../venv/bin/python. They must exist in the sandbox, but can be empty.
        failures: For each shortcut in starting a sandbox, such as the fork of a template, when it recently failed.
    """

    executable: str
    paths: list[str]
    import_path: list[str]
    detours: list[str]
    failures: dict[object, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._modification_times = self._read_modification_times()

    def _read_modification_times(self) -> list[int]:
        watched = [self.executable, *(entry for entry in self.import_path if entry.endswith("-packages"))]
        return [os.stat(path).st_mtime_ns for path in watched if os.path.exists(path)]

    @property
    def has_changed(self) -> bool:
        """Whether the interpreter has been replaced, or a package installed or removed, since this was made."""
        return self._read_modification_times() != self._modification_times


_installations: dict[str, PythonInstallation] = {}


async def find_installation(python: str) -> PythonInstallation:
    """Ask an interpreter where its files are. The answer is reused until its packages change."""
    if python in _installations and not _installations[python].has_changed:
        return _installations[python]
    stdout, stderr = await _ask_for_paths(python)
    try:
        executable, prefixes, paths, import_path = json.loads(stdout)
    except ValueError:
        output = (stdout + stderr).decode(errors="replace").strip()
        raise SandboxError(f"{python} is not a working Python. It said:\n{output}") from None
    for prefix in sorted({*map(_without_detours, prefixes), *map(os.path.realpath, prefixes)}):
        is_conda = os.path.isdir(os.path.join(prefix, "conda-meta"))
        paths += [prefix] if is_conda else [os.path.join(prefix, part) for part in _SHOWN_IN_PREFIX]
    direct = _without_detours(executable)
    as_written = [python, executable, *prefixes, *(target for _, target in _links_to(direct))]
    detours = [folder for path in as_written for folder in _detours(path)]
    if len(_installations) >= _INSTALLATIONS_REMEMBERED:
        del _installations[next(iter(_installations))]
    installation = _installations[python] = PythonInstallation(direct, paths, import_path, detours)
    return installation


async def _ask_for_paths(python: str) -> tuple[bytes, bytes]:
    """Run `_PRINT_PATHS` in the interpreter, and return its standard output and error."""
    # asyncio's own subprocesses fail on the core loop once the application has installed uvloop's policy.
    process = subprocess.Popen(
        [python, "-I", "-c", _PRINT_PATHS],
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=PIPE,
        cwd="/",
        start_new_session=True,
    )
    try:
        return await anyio.to_thread.run_sync(process.communicate, abandon_on_cancel=True)
    finally:
        if process.returncode is None:  # Kill the whole group, since a launcher script's child would survive.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _without_detours(path: str) -> str:
    """Return the same path without "..".

    Symbolic links after the last ".." are kept, since a virtual environment's Python must be run through its link.
    """
    head, dots, tail = path.rpartition("/../")
    return os.path.normpath(os.path.join(os.path.realpath(head + dots), tail) if dots else path)


def _detours(path: str) -> Iterator[str]:
    """Yield each folder that the path leaves by ".."."""
    parts = path.split("/")
    for index in range(1, len(parts)):
        if parts[index] == "..":
            yield os.path.normpath("/".join(parts[:index]) or "/")


def _links_to(executable: str) -> Iterator[tuple[str, str]]:
    """Follow the chain of symbolic links from `executable` to the real program. Yield each link and its target."""
    while os.path.islink(executable):
        target = os.path.join(os.path.dirname(executable), os.readlink(executable))
        yield executable, target
        executable = _without_detours(target)


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of the folders, or is below one."""
    return any(is_within(path, folder) for folder in folders)


def read_only(paths: Iterable[str]) -> list[Mount]:
    """Return read-only mounts for those of the paths that exist."""
    return [("--ro-bind", path, path) for path in paths if os.path.exists(path)]


def pinned(paths: Sequence[str], writable: Sequence[str]) -> list[Mount]:
    """Return mounts that keep a cell from moving any of `paths`.

    If /data is writable and /data/a/b is read-only, a cell could rename /data/a, and make its own /data/a/b for the
    host to find. A mount point cannot be renamed, so each folder like /data/a is mounted on itself.
    """
    folders = {
        str(folder) for path in paths if is_within_any(path, writable) for folder in Path(path).parents
    }
    movable = {folder for folder in folders - {*writable} if is_within_any(folder, writable)}
    return [("--bind", folder, folder) for folder in sorted(movable) if not is_within_any(folder, paths)]


def common_mounts(installation: PythonInstallation, user_paths: Sequence[str]) -> list[Mount]:
    """Return the mounts that every sandbox has: the system's files and those of a Python.

    `user_paths` are the paths that the user chose to show, such as the working folder. The caller mounts those.
    """
    python_paths = (*installation.paths, os.path.dirname(LAUNCHER))
    trusted = [path for path in python_paths if not is_within_any(path, _SYSTEM_FOLDERS)]
    # Mounting a symbolic link shows its target. An earlier cell may have pointed a link in the user's folders at
    # anything, so such links are left out. The link itself is still seen, as part of its folder.
    trusted = [path for path in trusted if not (is_within_any(path, user_paths) and os.path.islink(path))]
    trusted += [*_SYSTEM_FOLDERS, *(f"/etc/{name}" for name in _SHOWN_IN_ETC.split())]
    shown = [*trusted, *user_paths]
    # On most systems /bin and /lib are links into /usr. They are made as links again, since a mount takes bubblewrap
    # most of a millisecond, and a link almost no time.
    links = [
        path
        for path in trusted
        if path in _SYSTEM_FOLDERS and os.path.islink(path) and is_within(os.path.realpath(path), "/usr")
    ]
    everything = [
        ("--proc", "/proc"),
        ("--dev", "/dev"),
        *read_only(path for path in trusted if path not in links),
    ]
    links += [link for link, _ in _links_to(installation.executable) if not is_within_any(link, shown)]
    everything += [("--symlink", os.readlink(link), link) for link in links]
    if os.getuid() == 0:
        # Root needs no capability to change the machine's settings there, and bubblewrap leaves them writable.
        everything += read_only(["/proc/sys"])
    everything += [("--dir", folder) for folder in installation.detours if not is_within_any(folder, shown)]
    return everything


def command(mounts: Sequence[Mount], options: Sequence[str]) -> list[str]:
    """Return a bubblewrap command, to which the caller appends the program to run.

    Args:
        mounts: What to show. They must include `common_mounts` and /tmp.
        options: Further options for bubblewrap, which are placed after the mounts.

    Raises:
        SandboxError: If bubblewrap is not installed.
    """
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxError(
            "A sandbox needs bubblewrap, and there is no bwrap on PATH. On Debian or Ubuntu: apt install bubblewrap"
        )
    # A later mount covers an earlier one, so deeper paths go last, and the most specific rule wins.
    in_order = sorted(mounts, key=lambda mount: mount[-1].rstrip("/").count("/"))
    return [
        *(bwrap, "--unshare-user", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--cap-drop", "ALL", "--die-with-parent", "--new-session"),
        *(word for mount in in_order for word in mount),
        *options,
        *("--remount-ro", "/", "--chdir", "/", "--"),
    ]
