"""Finds the open files, connections, shared memory and child processes that make a fork unsafe.

For example, if a kernel and its fork both write to one open database file, each can erase the other's rows.
Threads are checked in `threads.py`.
"""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import os
import select
import stat
import subprocess
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..process import tags
from . import descriptors
from .descriptors import OpenDescriptor
from .memory import MemoryMap

_known_logs: weakref.WeakSet[Any] = weakref.WeakSet()
"""The file objects of the logs that earlier searches found."""
_not_logs: set[tuple[int, int]] = set()
"""The descriptor and inode of each file for which a search of all objects found no text file object."""

_children_without_owner: set[int] = set()
"""The ids of ended child processes that were still there after a search of all objects for their `Popen`."""


class FoundHazard(NamedTuple):
    """One reason why a fork is unsafe. The host turns it into a `langcode.errors.Hazard`."""

    kind: str
    description: str


def in_files(files: list[OpenDescriptor], logs: set[int]) -> Iterator[FoundHazard]:
    """Yield the hazards among open files. The descriptors in `logs`, from `flush_logs`, are safe to write to."""
    pipes = descriptors.internal_pipes(files)
    for file in files:
        if file.is_on_disk:
            if file.is_writable and file.descriptor not in logs:
                yield FoundHazard("file", f"the file {file.target} is open for writing")
            elif file.locked:
                yield FoundHazard("file", f"the file {file.target} is locked")
        elif stat.S_ISSOCK(file.mode):
            yield FoundHazard("connection", f"{_describe_socket(file.descriptor)} is open")
        elif not stat.S_ISFIFO(file.mode):
            yield FoundHazard(
                "device", f"{file.target} is open" + (" (CUDA)" if "nvidia" in file.target else "")
            )
        elif not any(file in pipe for pipe in pipes):
            yield FoundHazard("connection", f"{file.target} is open")
        elif not file.is_writable:
            poller = select.poll()
            poller.register(file.descriptor, select.POLLIN)
            if poller.poll(0):
                yield FoundHazard("connection", f"{file.target} holds unread data")


def in_memory(memory: MemoryMap) -> Iterator[FoundHazard]:
    """Yield a hazard for each region of memory that both the original and a fork could write to."""
    for mapping in memory.shared:
        if not mapping.is_semaphore:
            yield FoundHazard("file", f"{mapping.path or 'shared memory'} is mapped for writing")


def in_interpreters() -> list[FoundHazard]:
    """Return a hazard if a subinterpreter exists, as for an `InterpreterPoolExecutor`. Python cannot fork then."""
    module = sys.modules.get("_interpreters")
    if module is None or len(module.list_all()) == 1:
        return []
    return [FoundHazard("thread", "a subinterpreter is open")]


def _describe_socket(descriptor: int) -> str:
    with contextlib.suppress(OSError), descriptors.as_socket(descriptor) as view:
        with contextlib.suppress(OSError):
            return f"a connection to {view.getpeername() or 'another local socket'}"
        return f"a socket on {view.getsockname()}"
    return "a socket"


def flush_logs(files: list[OpenDescriptor], namespace: dict[str, Any]) -> set[int]:
    """Flush the log files among `files`, so that a fork does not write their text again. Return their descriptors.

    A log is the one kind of file that may be open for writing during a fork, because any number of processes
    can append lines to it. A compressor or an archive may open its file for appending too, but its later bytes
    depend on its earlier ones. So a file counts as a log only if we find the text file object that `open` made
    for it. We look in the variables and the logging handlers first, as searching all objects is slow.
    """
    appended = {
        file.descriptor: (file.descriptor, file.inode)
        for file in files
        if file.is_on_disk and file.is_writable and file.flags & os.O_APPEND
    }
    _not_logs.intersection_update(appended.values())
    if not appended:
        return set()
    handlers = [reference() for reference in logging._handlerList]  # type: ignore[attr-defined]
    found = _text_files(
        [*_known_logs, *namespace.values(), *(getattr(each, "stream", None) for each in handlers)]
    )
    if any(number not in found and key not in _not_logs for number, key in appended.items()):
        found.update(_text_files(gc.get_objects()))
        _not_logs.update(key for number, key in appended.items() if number not in found)
    logs = appended.keys() & found.keys()
    for number in logs:
        found[number].flush()
        _known_logs.add(found[number])
    return logs


def _text_files(candidates: Iterable[Any]) -> dict[int, Any]:
    """Return the open, writable text files among these objects, by descriptor."""
    found = {}
    for file in candidates:
        if type(file) is io.TextIOWrapper and type(file.buffer) in (io.BufferedWriter, io.BufferedRandom):
            raw = file.buffer.raw
            if type(raw) is io.FileIO and not raw.closed:
                found[raw.fileno()] = file
    return found


def in_children(harmless: set[int]) -> list[FoundHazard]:
    """Return a hazard for each child process, except those whose ids are in `harmless`.

    Children stay with the original, so a fork can neither wait for one nor learn how it ended. A child that has
    already ended is no hazard once its `Popen` has the exit code.
    """
    children = _list_children(harmless)
    ended = {pid for pid, has_ended in children.items() if has_ended}
    if ended - _children_without_owner:
        _let_owners_wait(ended)
        children = _list_children(harmless)
    _children_without_owner.clear()
    _children_without_owner.update(ended & children.keys())
    found = []
    for pid, has_ended in children.items():
        state = "has ended, and nothing has waited for it" if has_ended else "is running"
        found.append(FoundHazard("process", f"the child process {_process_name(pid)!r} (pid {pid}) {state}"))
    return found


def _list_children(harmless: set[int]) -> dict[int, bool]:
    """Map the id of each child process to whether it has ended."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # There are no children, so the slow listing is not needed.
        return {}
    me = str(os.getpid()).encode()
    statuses = {pid: tags.status_of(pid) for pid in tags.all_pids() if pid not in harmless}
    return {pid: status[0] == b"Z" for pid, status in statuses.items() if status[1] == me}


def _let_owners_wait(pids: set[int]) -> None:
    """Make the `Popen` or `multiprocessing.Process` of each ended child read its exit code now.

    In a fork, `Popen.wait` would find no such child, and would report success.
    """
    if multiprocessing := sys.modules.get("multiprocessing.process"):
        multiprocessing.active_children()
    for owner in gc.get_referrers(subprocess.Popen, *subprocess.Popen.__subclasses__()):
        if issubclass(type(owner), subprocess.Popen) and getattr(owner, "pid", None) in pids:
            owner.poll()


def _process_name(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""
