"""The commands that error messages give for installing a package.

An environment often has no pip, as when uv made it. So each command is chosen from what is on this machine. The
environment's files are only looked at: its Python is not run, since it may be meant for a sandbox.

This module is slow to import, so import it only when there is an error to explain.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from langcode._kernel.transfer.packages import bundled_pip

_NEW_ENVIRONMENT = "langcode-env"


def advise_ipykernel(python: str) -> str:
    """Return a sentence that says how to make this interpreter able to run kernels."""
    return _advise(python, ["ipykernel"], "To run kernels there", for_development=True)


def explain_missing_module(python: str, name: str) -> str:
    """Return the error message for an interpreter that cannot import a module that kernels need."""
    return f"{python} cannot import {name}. {advise_ipykernel(python)}"


def advise_extra(extra: str) -> str:
    """Return a sentence that says how to add one of langcode's extras to this program's environment.

    With "", it says how to add the packages that langcode always needs.
    """
    suffix = f"[{extra}]" if extra else ""
    # The name "langcode" alone would get someone else's package from PyPI.
    if requirement := _own_source(suffix):
        return _advise(sys.executable, requirement, "To install it")
    return _advise(sys.executable, [f".{suffix}"], "In the langcode checkout")


def _own_source(suffix: str) -> list[str] | None:
    """Return an installer's arguments for langcode from where it was installed, if known. `suffix` is like "[web]"."""
    try:
        origin = json.loads(metadata.distribution("langcode").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return None
    url = urlsplit(origin["url"])
    if version := origin.get("vcs_info"):
        return [f"langcode{suffix} @ {version['vcs']}+{origin['url']}@{version['commit_id']}"]
    if url.scheme != "file":
        return [f"langcode{suffix} @ {origin['url']}"]
    if not os.path.exists(path := url2pathname(url.path)):
        return None
    return [*(["--editable"] if origin.get("dir_info", {}).get("editable") else []), path + suffix]


def _advise(python: str, requirement: list[str], purpose: str, *, for_development: bool = False) -> str:
    prefix, uv = _prefix_of(python), _find_uv()
    if uv and prefix.name == ".venv" and (prefix.parent / "uv.lock").exists():
        # `uv sync` would remove a package that the project does not list.
        group = ["--dev"] if for_development else []
        return f"{purpose}, run: {_join(uv, 'add', *group, '--project', str(prefix.parent), *requirement)}"
    if _is_externally_managed(python):
        create = _join(python, "-m", "venv", "--without-pip", "--system-site-packages", _NEW_ENVIRONMENT)
        install = _join(*_installer(f"{_NEW_ENVIRONMENT}/bin/python"), *requirement)
        return (
            f"{python} takes no packages from pip, so use a virtual environment such as {_NEW_ENVIRONMENT} instead. "
            f"{purpose}, run: {create} && {install}"
        )
    return f"{purpose}, run: {_join(*_installer(python), *requirement)}"


def _installer(python: str) -> list[str]:
    """Return the start of a command that installs packages for this interpreter, and adds no pip to it."""
    prefix, host_has_pip = _prefix_of(python), importlib.util.find_spec("pip") is not None
    has_pip = any(prefix.glob("lib/python*/site-packages/pip")) or (prefix / "Lib/site-packages/pip").exists()
    if has_pip or (host_has_pip and python == sys.executable):
        return [python, "-m", "pip", "install"]
    if uv := _find_uv():
        return [uv, "pip", "install", "--python", python]
    if host_has_pip:
        return [sys.executable, "-m", "pip", "--python", python, "install"]
    with contextlib.suppress(RuntimeError):
        return [sys.executable, os.path.join(bundled_pip(), "pip"), "--python", python, "install"]
    return ["uv", "pip", "install", "--python", python]  # There is no installer here, and uv needs no other.


def _prefix_of(python: str) -> Path:
    folder = Path(python).parent
    return folder.parent if folder.name in ("bin", "Scripts") else folder


def _is_externally_managed(python: str) -> bool:
    """Whether installers refuse this interpreter, as they do Debian's and Homebrew's (PEP 668)."""
    if (_prefix_of(python) / "pyvenv.cfg").exists():
        return False
    real = Path(python).resolve()
    return (real.parent.parent / "lib" / real.name / "EXTERNALLY-MANAGED").exists()


def _find_uv() -> str | None:
    return "uv" if shutil.which("uv") else shutil.which("uv", path=os.path.dirname(sys.executable))


def _join(*words: str) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
