"""Installing packages into the kernel's own environment. This runs as a cell, so that its output streams."""

from __future__ import annotations

import glob
import importlib
import importlib.util
import os
import shutil
import site
import subprocess
import sys

_PIP_INSTALL = ["install", "--no-input", "--disable-pip-version-check", "--progress-bar", "off"]


def install(namespace: object, packages: list[str], root: str | None, host_pip: list[str] | None) -> None:
    process = subprocess.Popen(
        [*_installer(host_pip), "--", *packages],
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
    if process.returncode:
        raise RuntimeError(f"The installer ended with exit status {process.returncode}.")
    user_site = site.getusersitepackages()
    if site.ENABLE_USER_SITE and user_site not in sys.path and os.path.isdir(user_site):
        site.addsitedir(
            user_site
        )  # pip falls back on it, and Python adds it only if it is there at the start.
    importlib.invalidate_caches()


def _installer(host_pip: list[str] | None) -> list[str]:
    """None of these adds pip to an environment that lacks it."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", *_PIP_INSTALL]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    if host_pip:
        return [*host_pip, "--python", sys.executable, *_PIP_INSTALL]
    library = glob.escape(os.path.dirname(os.__file__))
    for pattern in (f"{library}/ensurepip/_bundled/pip-*.whl", "/usr/share/python-wheels/pip-*.whl"):
        for wheel in glob.glob(pattern):
            return [sys.executable, os.path.join(wheel, "pip"), *_PIP_INSTALL]
    raise RuntimeError(f"{sys.executable} has no pip or ensurepip, and uv is not on its PATH. Install one.")
