"""Which files are open for writing. Writes through a descriptor or a mapping make no call that the filter pauses."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator

from ...process import tags
from ..versions import open_file

_F_SETSIG = 10


def processes_of(wanted: Collection[int]) -> list[int]:
    """The processes that have one of these tags."""
    return [pid for pid in tags.all_pids() if tags.of(pid) in wanted]


class FileHolders:
    """How some processes hold one file.

    Attributes:
        descriptors: The links in /proc of those that can write it.
        is_mapped: Whether it is mapped for writing.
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
    """The paths that these processes can write without another call."""
    found: defaultdict[str, FileHolders] = defaultdict(FileHolders)
    for pid in pids:
        with contextlib.suppress(OSError):
            for link in _writable_descriptors(pid):
                with contextlib.suppress(OSError):
                    found[os.readlink(link)].descriptors.append(link)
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
    """Whether a process without one of these tags has the file open for writing. This looks at them all."""
    for pid in tags.all_pids():
        with contextlib.suppress(OSError):
            for link in _writable_descriptors(pid) if tags.of(pid) not in ours else ():
                with contextlib.suppress(OSError):
                    if os.readlink(link)[0] == "/" and os.path.samestat(os.stat(link), status):
                        return True
    return False


def is_being_written(place: str) -> bool:
    """Whether any process has the file open for writing. Linux grants a lease only if none has."""
    try:
        descriptor = open_file(place, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.fcntl(
            descriptor, _F_SETSIG, signal.SIGURG
        )  # The usual signal for a broken lease would kill us.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def activity_of(pid: int) -> bytes:
    """Something that changes when a process reads or writes. It is empty once the process has gone."""
    try:
        with open(f"/proc/{pid}/io", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
