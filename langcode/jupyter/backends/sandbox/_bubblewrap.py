"""A supervisor inside bubblewrap. A session and its forks share it, since a fork keeps its parent's namespaces."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence

import anyio

from langcode.errors import SandboxError
from langcode.jupyter._sandbox import Sandbox
from langcode.jupyter.backends.forked._link import HostLink
from langcode.jupyter.backends.forked._supervisor import LAUNCHER, Supervisor
from langcode.jupyter.backends.forked._templates import Templates
from langcode.jupyter.backends.local._process import remove_folder

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/var/cache/fontconfig")
_ETC = (
    *(
        "alternatives",
        "fonts",
        "ld.so.cache",
        "ld.so.conf",
        "ld.so.conf.d",
        "localtime",
        "timezone",
        "passwd",
    ),
    *("group", "nsswitch.conf", "mime.types", "matplotlibrc", "os-release", "ssl/certs", "ssl/openssl.cnf"),
    *("pki/ca-trust", "pki/tls/certs", "protocols", "services"),
)
_ETC_FOR_NETWORK = ("resolv.conf", "hosts")
_PARTS_OF_A_PREFIX = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
"""A virtual environment may have been made in a project's own folder, beside its secrets."""

_PROBE = """
import json, os, site, sys
user_site = [site.getusersitepackages()] if sys.prefix == sys.base_prefix else []
print(json.dumps([sys.executable, [sys.prefix, sys.base_prefix], user_site]))
"""


class RunningSandbox:
    def __init__(self, host: Supervisor) -> None:
        self._root = tempfile.mkdtemp(prefix="box-", dir=host.folder)
        for name in ("run", "tmp"):
            os.mkdir(os.path.join(self._root, name), 0o700)
        self.folder = os.path.join(self._root, "run")
        self.supervisor = Supervisor(self.folder, HostLink())
        self.templates = Templates(self.supervisor)
        self._host = host
        self._process = host.new_process()

    async def launch(self, sandbox: Sandbox, python: str, cwd: str, also_read: Sequence[str]) -> None:
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise SandboxError(
                "A sandbox needs bubblewrap, on Linux. On Debian or Ubuntu: apt install bubblewrap"
            )
        for path in (*sandbox.read, *sandbox.write):
            if not os.path.exists(path):
                raise SandboxError(f"The sandbox is to show {path}, which does not exist.")
        executable, interpreter = await _interpreter_paths(python)
        etc = [f"/etc/{name}" for name in (*_ETC, *(_ETC_FOR_NETWORK if sandbox.network else ()))]
        trusted = [*_SYSTEM, *etc, *interpreter, os.path.dirname(LAUNCHER), *also_read]
        given = [str(path) for path in (cwd, *sandbox.read, *sandbox.write)]
        # A link in a given folder is shown already, and an earlier cell may have aimed it anywhere.
        trusted = [path for path in trusted if not (os.path.islink(path) and _is_within(path, given))]
        mounts = [
            *(("--ro-bind", path, path) for path in trusted if os.path.exists(path)),
            *(("--ro-bind", str(path), str(path)) for path in sandbox.read),
            *(("--bind", str(path), str(path)) for path in (cwd, *sandbox.write)),
            ("--tmpfs", self._host.folder),  # Hides other kernels' sockets, even if a folder above is shown.
            ("--bind", self.folder, self.folder),
        ]
        mounts.sort(key=lambda mount: mount[-1].rstrip("/").count("/"))  # The most specific rule wins.
        argv = [
            *(bwrap, "--unshare-all", "--unshare-user", *(["--share-net"] if sandbox.network else [])),
            *("--cap-drop", "ALL", "--die-with-parent", "--new-session", "--as-pid-1"),
            *("--bind", os.path.join(self._root, "tmp"), "/tmp"),
            *(word for mount in mounts for word in mount),
            *(
                word
                for link in _links_to(executable, trusted + given)
                for word in ("--symlink", os.readlink(link), link)
            ),
            *("--proc", "/proc", "--dev", "/dev", "--remount-ro", self._host.folder, "--remount-ro", "/"),
            *("--chdir", "/", "--", executable, "-I", "-S", LAUNCHER, "process.supervisor"),
        ]
        await self._process.spawn(argv, {}, "/", self.supervisor.link)
        if await asyncio.shield(self.supervisor.link.first) is None:
            raise SandboxError(
                f"The sandbox could not be set up: bwrap {await self._process.explain_failure()}"
            )

    async def close(self) -> None:
        await self._process.end()
        self.supervisor.link.close()
        await remove_folder(self._root)


async def _interpreter_paths(python: str) -> tuple[str, list[str]]:
    """The executable behind any launcher script, and the folders that it needs."""
    probe = await anyio.run_process([python, "-I", "-c", _PROBE], check=False)
    try:
        executable, prefixes, paths = json.loads(probe.stdout)
    except ValueError:
        said = (probe.stdout + probe.stderr).decode(errors="replace").strip()
        raise SandboxError(f"{python} is not a working Python. It said:\n{said}") from None
    for prefix in {*prefixes, *map(os.path.realpath, prefixes)}:
        is_conda = os.path.isdir(os.path.join(prefix, "conda-meta"))
        paths += [prefix] if is_conda else [os.path.join(prefix, part) for part in _PARTS_OF_A_PREFIX]
    return executable, [path for path in paths if not _is_within(path, _SYSTEM)]


def _links_to(executable: str, shown: Sequence[str]) -> Iterator[str]:
    """The links on the way to an executable that the sandbox would otherwise lack."""
    while os.path.islink(executable):
        if not _is_within(executable, shown):
            yield executable
        executable = os.path.normpath(os.path.join(os.path.dirname(executable), os.readlink(executable)))


def _is_within(path: str, folders: Sequence[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)
