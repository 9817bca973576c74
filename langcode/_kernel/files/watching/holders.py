"""Finds out from /proc which files processes have open for writing.

The filter does not pause writes through a descriptor or a memory map that is already open, so the tracker must know
of those files in advance.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator

from ...forking.memory import may_share_memory
from ...process import tags
from ..versions import open_file

_F_SETSIG = 10


def processes_of(wanted: Collection[int]) -> list[int]:
    """Return the ids of the processes that have one of these tags."""
    return [pid for pid in tags.all_pids() if tags.of(pid) in wanted]


class FileHolders:
    """The ways in which some processes can write one file.

    Attributes:
        descriptors: The descriptors that are open for writing, each as its link in /proc.
        is_mapped: Whether the file is mapped into memory for writing.
    """

    def __init__(self) -> None:
        self.descriptors: list[str] = []
        self.is_mapped = False

    @property
    def is_appended_to(self) -> bool:
        for link in self.descriptors:
            with (
                contextlib.suppress(OSError),
                open(link.replace("/fd/", "/fdinfo/"), "rb", buffering=0) as file,
            ):
                if int(file.readall().split()[3], 8) & os.O_APPEND:
                    return True
        return False


def written_by(pids: list[int]) -> dict[str, FileHolders]:
    """Return the files that these processes have open or mapped for writing, by path."""
    found: defaultdict[str, FileHolders] = defaultdict(FileHolders)
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in _writable_descriptors(pid):
                with contextlib.suppress(OSError):
                    found[os.readlink(link)].descriptors.append(link)
            if not may_share_memory(pid):  # Reading the map would take most of the time of a mark.
                continue
            with open(f"/proc/{pid}/maps", "rb", buffering=0) as file:
                maps = file.readall()
            for line in maps.splitlines() if b" rw-s " in maps else ():
                if (fields := line.split(maxsplit=5))[1] == b"rw-s" and len(fields) == 6:
                    found[os.fsdecode(fields[5])].is_mapped = True
    return {path: each for path, each in found.items() if path[0] == "/" and not path.endswith(" (deleted)")}


def _writable_descriptors(pid: int) -> Iterator[str]:
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if os.lstat(f"/proc/{pid}/fd/{name}").st_mode & stat.S_IWUSR:
                yield f"/proc/{pid}/fd/{name}"


def is_written_by_others(status: os.stat_result, ours: Collection[int]) -> bool:
    """Whether a process with none of the tags in `ours` has the file open for writing. This reads all of /proc."""
    for pid in tags.all_pids():
        with contextlib.suppress(OSError):
            for link in _writable_descriptors(pid) if tags.of(pid) not in ours else ():
                with contextlib.suppress(OSError):
                    if os.readlink(link)[0] == "/" and os.path.samestat(os.stat(link), status):
                        return True
    return False


def is_being_written(place: str) -> bool:
    """Whether any process has the file open for writing. Linux grants a read lease only if none has."""
    try:
        descriptor = open_file(place, os.O_RDONLY)
    except OSError:
        return False
    try:
        # If someone opens the file during the lease, Linux sends a signal. The default, SIGIO, would kill this process.
        fcntl.fcntl(descriptor, _F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def activity_of(pid: int) -> bytes:
    """Return a process's I/O counters, which change whenever it reads or writes. Empty if the process has ended."""
    try:
        with open(f"/proc/{pid}/io", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
