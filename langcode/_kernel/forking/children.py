"""Child processes. They stay the original's, so a fork can neither wait for one nor learn how it ended."""

from __future__ import annotations

import gc
import os
import subprocess
import sys

from ..process import tags
from .hazards import FoundHazard

_searched: set[int] = set()
"""Ended children whose owner a search of the whole heap has already failed to find."""


def find_hazards(harmless: set[int]) -> list[FoundHazard]:
    """Let the owners of ended children collect their exit codes, and return a hazard for each child that is left."""
    children = _list(harmless)
    ended = {pid for pid, has_ended in children.items() if has_ended}
    if ended - _searched:
        _collect(ended)
        children = _list(harmless)
    _searched.clear()
    _searched.update(ended & children.keys())
    found = []
    for pid, has_ended in children.items():
        state = "has ended, and nothing has waited for it" if has_ended else "is running"
        found.append(FoundHazard("process", f"the child process {_name(pid)!r} (pid {pid}) {state}"))
    return found


def _list(harmless: set[int]) -> dict[int, bool]:
    """Return whether each child has ended."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return {}
    me = str(os.getpid()).encode()
    statuses = {pid: tags.status_of(pid) for pid in tags.all_pids() if pid not in harmless}
    return {pid: status[0] == b"Z" for pid, status in statuses.items() if status[1] == me}


def _collect(pids: set[int]) -> None:
    """In a fork, `Popen.wait` would find no such child and report success."""
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        multiprocessing.active_children()
    for owner in gc.get_referrers(subprocess.Popen, *subprocess.Popen.__subclasses__()):
        if issubclass(type(owner), subprocess.Popen) and getattr(owner, "pid", None) in pids:
            owner.poll()


def _name(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""
