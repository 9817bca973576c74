"""A program that downloads or builds a wheel for each requirement, and for each dependency that is not installed.

The wheels go in its working folder. It runs in a sandbox of its own: see `jupyter/_backends/sandbox/installer.py`.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module

from ..process.link import Link
from ..transfer.packages import PIP_OPTIONS, bundled_pip


def main(*requirements: str) -> None:
    """Fetch the wheels, or exit with pip's status. Standard input is the link to the host."""
    wheel = None if _has_pip() else bundled_pip()
    if wheel:
        sys.path.append(wheel)
    with contextlib.closing(Link(os.dup(0))) as link:
        link.send({"hosts": _default_hosts()})
        link.receive_one()  # The host's proxy now allows those hosts.
    pip = [sys.executable, *([f"{wheel}/pip"] if wheel else ["-I", "-m", "pip"])]
    report = os.path.join(tempfile.mkdtemp(), "report.json")
    # A dry run lists only what is missing. `pip wheel` alone would fetch the installed dependencies again.
    dry_run = ["install", *PIP_OPTIONS, "--dry-run", "--quiet", "--report", report]
    _run([*pip, *dry_run, "--", *map(_writable_copy, requirements)])
    with open(report, encoding="utf-8") as file:
        needed = [
            each["download_info"]["url"]
            if each["is_direct"]
            else "{name}=={version}".format(**each["metadata"])
            for each in json.load(file)["install"]
        ]
    if needed:
        _run([*pip, "wheel", *PIP_OPTIONS, "--no-deps", "--", *needed])


def _has_pip() -> bool:
    try:
        return bool(import_module("pip"))
    except ImportError:
        return False


def _default_hosts() -> list[str]:
    """Return the hosts of pip's default index. A company's DNS may resolve them to a mirror at a private address."""
    try:
        index = import_module("pip._internal.models.index").PyPI
        return [index.netloc, index.file_storage_domain]
    except (ImportError, AttributeError):
        return []


def _writable_copy(requirement: str) -> str:
    """If the requirement is a project's folder, return a copy. A build writes there, and the original is read-only."""
    if os.path.isabs(requirement) and os.path.isdir(requirement):
        return shutil.copytree(requirement, os.path.join(tempfile.mkdtemp(), "project"), symlinks=True)
    return requirement


def _run(command: list[str]) -> None:
    if status := subprocess.call(command, stdin=subprocess.DEVNULL):
        sys.exit(status)
