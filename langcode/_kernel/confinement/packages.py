"""Where packages are installed in a sandbox, whose interpreter is read-only.

They go in a virtual environment in the sandbox's /tmp. That environment also sees the interpreter's own packages.
"""

from __future__ import annotations

import os
import site
import sys

VARIABLE = "LANGCODE_SANDBOX_PACKAGES"
"""The environment variable that holds `FOLDER` in a sandbox. It is not set elsewhere."""
FOLDER = "/tmp/.packages"


def site_folder() -> str | None:
    """Return the virtual environment's site-packages folder, or None outside a sandbox."""
    folder = os.environ.get(VARIABLE)
    return folder and f"{folder}/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"


def create() -> str:
    """Make the virtual environment unless it exists, and return the path of its interpreter."""
    folder, packages = os.environ[VARIABLE], str(site_folder())
    python = f"{folder}/bin/python"
    if not os.path.exists(python):
        os.makedirs(packages, exist_ok=True)
        os.makedirs(f"{folder}/bin", exist_ok=True)
        program = os.path.realpath("/proc/self/exe")
        with open(f"{folder}/pyvenv.cfg", "w") as file:
            file.write(f"home = {os.path.dirname(program)}\ninclude-system-site-packages = false\n")
        with open(f"{packages}/_base.pth", "w") as file:
            file.write(f"import site; list(map(site.addsitedir, {site.getsitepackages()!a}))\n")
        os.symlink(program, python)
    return python


def activate() -> None:
    """If the virtual environment exists, make this process and its future children prefer its packages."""
    packages = site_folder()
    if packages and packages not in sys.path and os.path.isdir(packages):
        sites = [index for index, entry in enumerate(sys.path) if entry.endswith("-packages")]
        sys.path.insert(sites[0] if sites else len(sys.path), packages)
        for name in sorted(os.listdir(packages)):
            if name.endswith(".pth") and name != "_base.pth":
                site.addpackage(packages, name, None)
        programs = f"{os.environ[VARIABLE]}/bin"
        sys.executable = f"{programs}/python"
        os.environ["PATH"] = os.pathsep.join([programs, os.environ.get("PATH", os.defpath)])
