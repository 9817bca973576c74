"""bubblewrap's command lines: which files a sandbox sees, and what to do when it cannot be made."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from langcode.errors import SandboxError
from langcode.jupyter._backends.forked.supervisor import LAUNCHER
from langcode.jupyter._backends.sandbox.interpreter import PythonInstallation, links_to

Mount = tuple[str, ...]
"""bubblewrap's arguments for one path, which is the last of them."""

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/var/cache/fontconfig")
_ETC = """
    alternatives fonts ld.so.cache localtime timezone passwd group nsswitch.conf mime.types matplotlibrc os-release
    ld.so.conf ld.so.conf.d ssl/certs ssl/openssl.cnf pki/ca-trust pki/tls/certs protocols services
"""

_SWITCHES = {
    ("kernel/apparmor_restrict_unprivileged_userns", "1"): (
        "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Give bwrap a profile that allows `userns`, "
        "or run: sysctl kernel.apparmor_restrict_unprivileged_userns=0"
    ),
    ("kernel/unprivileged_userns_clone", "0"): (
        "User namespaces are turned off here. Run: sysctl kernel.unprivileged_userns_clone=1"
    ),
    ("user/max_user_namespaces", "0"): (
        "User namespaces are turned off here. Run: sysctl user.max_user_namespaces=10000"
    ),
}
_IN_A_CONTAINER = (
    "A sandbox needs user namespaces, and as many as there are sandboxes (sysctl user.max_user_namespaces). "
    "Docker's defaults forbid them: run the container with --security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined, or use a remote kernel."
)


def read_only(paths: Iterable[str]) -> list[Mount]:
    """Return mounts for those of the paths that exist."""
    return [("--ro-bind", path, path) for path in paths if os.path.exists(path)]


def pinned(paths: Sequence[str], writable: Sequence[str]) -> list[Mount]:
    """Return mounts that keep a cell from moving these paths, by renaming a folder above one.

    A mount point cannot be renamed, so each such folder is mounted on itself.
    """
    folders = {str(folder) for path in paths for folder in Path(path).parents}
    movable = {folder for folder in folders - {*writable} if is_within(folder, writable)}
    return [("--bind", folder, folder) for folder in sorted(movable) if not is_within(folder, paths)]


def command(
    interpreter: PythonInstallation, mounts: Sequence[Mount], given: Sequence[str], options: Sequence[str]
) -> list[str]:
    """Return the start of a command that runs a program among the system's files and the interpreter's.

    Args:
        interpreter: The Python to show.
        mounts: What else to show. They must include /tmp.
        given: The user's own folders among those.
        options: bubblewrap's options, which follow the mounts.

    Raises:
        SandboxError: bubblewrap is not installed.
    """
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxError(
            "A sandbox needs bubblewrap, on Linux. On Debian or Ubuntu: apt install bubblewrap"
        )
    trusted = [
        path for path in (*interpreter.paths, os.path.dirname(LAUNCHER)) if not is_within(path, _SYSTEM)
    ]
    # A link in a given folder is shown already, and an earlier cell may have aimed it anywhere.
    trusted = [path for path in trusted if not (is_within(path, given) and os.path.islink(path))]
    trusted += [*_SYSTEM, *(f"/etc/{name}" for name in _ETC.split())]
    shown = [*trusted, *given]
    # Each mount takes bubblewrap most of a millisecond, and a link none. On most systems /bin and /lib are links.
    links = [
        path
        for path in trusted
        if os.path.islink(path) and is_within(os.path.realpath(path), ["/usr"]) and path in _SYSTEM
    ]
    everything = [
        ("--proc", "/proc"),
        ("--dev", "/dev"),
        *read_only(p for p in trusted if p not in links),
        *mounts,
    ]
    links += [link for link, _ in links_to(interpreter.executable) if not is_within(link, shown)]
    everything += [("--symlink", os.readlink(link), link) for link in links]
    if (
        os.getuid() == 0
    ):  # Root needs no capability to change the machine's settings, and bubblewrap leaves them open.
        everything += read_only(["/proc/sys"])
    everything += [("--dir", folder) for folder in interpreter.detours if not is_within(folder, shown)]
    everything.sort(key=lambda mount: mount[-1].rstrip("/").count("/"))  # The most specific rule wins.
    return [
        *(bwrap, "--unshare-user", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--cap-drop", "ALL", "--die-with-parent", "--new-session"),
        *(word for mount in everything for word in mount),
        *options,
        *("--remount-ro", "/", "--chdir", "/", "--"),
    ]


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of the folders, or under one."""
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def cure() -> str:
    """Return advice for a machine on which bubblewrap has failed."""
    for (name, value), advice in _SWITCHES.items():
        setting = Path("/proc/sys", name)
        if setting.exists() and setting.read_text().strip() == value:
            return advice
    return _IN_A_CONTAINER
