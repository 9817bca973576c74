"""Puts in the working folder a wheel for each requirement, and for each dependency that the interpreter lacks.

This runs in a sandbox of its own: see `jupyter/_backends/sandbox/installer.py`.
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
    """The link to the host is standard input."""
    wheel = None if _has_pip() else bundled_pip()
    sys.path += filter(None, [wheel])
    with contextlib.closing(Link(os.dup(0))) as link:
        link.send({"hosts": _default_hosts()})
        link.receive_one()
    pip = [sys.executable, *([f"{wheel}/pip"] if wheel else ["-I", "-m", "pip"])]
    report = os.path.join(tempfile.mkdtemp(), "report.json")
    _run(
        [
            *pip,
            "install",
            *PIP_OPTIONS,
            "--dry-run",
            "--quiet",
            "--report",
            report,
            "--",
            *map(_own, requirements),
        ]
    )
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
    """Those of pip's own index, which a company's DNS may lead to a private mirror."""
    try:
        index = import_module("pip._internal.models.index").PyPI
        return [index.netloc, index.file_storage_domain]
    except (ImportError, AttributeError):
        return []


def _own(requirement: str) -> str:
    """A build writes in its project's folder, which is read-only here."""
    if os.path.isabs(requirement) and os.path.isdir(requirement):
        return shutil.copytree(requirement, os.path.join(tempfile.mkdtemp(), "project"), symlinks=True)
    return requirement


def _run(command: list[str]) -> None:
    if status := subprocess.call(command, stdin=subprocess.DEVNULL):
        sys.exit(status)
