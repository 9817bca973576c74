"""Installs packages into the kernel's own environment. This runs as a cell, so that the installer's output streams."""

from __future__ import annotations

import glob
import importlib
import importlib.util
import os
import shutil
import site
import subprocess
import sys

from ..confinement import packages as sandbox_packages

PIP_OPTIONS = ["--no-input", "--disable-pip-version-check", "--progress-bar", "off"]


def install(packages: list[str], root: str | None, host_pip: list[str] | None) -> None:
    """Install with the first installer that `_installer` finds. Relative paths start from the folder `root`."""
    _install([*_installer(host_pip), "--", *packages], root)


def install_in_sandbox(
    packages: list[str], root: str, wheels: str, offline: bool, status: int | None
) -> None:
    """Install packages for this sandbox alone.

    The host has already tried to download wheels into the folder `wheels`, and `status` is the exit status of that.
    """
    _check(status)
    wanted = [*sorted(glob.glob(f"{glob.escape(wheels)}/*.whl")), *packages]
    if wanted:
        pip = ["-m", "pip"] if importlib.util.find_spec("pip") else [f"{bundled_pip()}/pip"]
        options = [*PIP_OPTIONS, "--no-cache-dir", "--find-links", wheels]
        if offline:
            options.append("--no-index")
        _install([sandbox_packages.create(), *pip, "install", *options, "--", *wanted], root)
        sandbox_packages.activate()


def _install(command: list[str], root: str | None) -> None:
    """Run an installer, print its output, and make the new packages importable without a restart."""
    before = _path_files()
    process = subprocess.Popen(
        command,
        cwd=root or sys.modules["IPython"].get_ipython().starting_dir,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    with process:
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
        except BaseException:
            process.kill()
            raise
    _check(process.returncode)
    importlib.invalidate_caches()
    for path, modified in sorted(_path_files().items()):  # Python reads .pth files only when it starts.
        if before.get(path) != modified:
            site.addpackage(*os.path.split(path), None)
    user_site = site.getusersitepackages()
    if site.ENABLE_USER_SITE and user_site not in sys.path and os.path.isdir(user_site):
        # pip falls back on the user's site folder, which may not have existed when Python started.
        site.addsitedir(user_site)


def _check(status: int | None) -> None:
    if status != 0:
        raise RuntimeError(f"The installer ended with exit status {status}.")


def _path_files() -> dict[str, int]:
    """Return the .pth files in the site folders on `sys.path`, each with its time of modification."""
    folders = [entry for entry in sys.path if entry.endswith("-packages")]
    paths = [path for folder in folders for path in glob.glob(os.path.join(glob.escape(folder), "*.pth"))]
    return {path: os.lstat(path).st_mtime_ns for path in paths}


def _installer(host_pip: list[str] | None) -> list[str]:
    """Return the command that installs into this environment. If the environment has no pip, none is added to it."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", *PIP_OPTIONS]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    if host_pip:
        return [*host_pip, "--python", sys.executable, "install", *PIP_OPTIONS]
    return [sys.executable, os.path.join(bundled_pip(), "pip"), "install", *PIP_OPTIONS]


def bundled_pip() -> str:
    """Return the wheel of pip that comes with Python. pip can be run from inside it."""
    library = glob.escape(os.path.dirname(os.__file__))
    for pattern in (f"{library}/ensurepip/_bundled/pip-*.whl", "/usr/share/python-wheels/pip-*.whl"):
        for wheel in glob.glob(pattern):
            return wheel
    raise RuntimeError(f"{sys.executable} has neither pip nor ensurepip. Install one of them.")
