"""A sandbox's first process: it gives up its privileges, reports to the host, and then supervises the sandbox.

Every other process in the sandbox descends from this one, and so inherits its restrictions. Because it is process 1,
cells cannot kill or stop it, and Linux kills them all when it ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import itertools
import os
import re
import resource
import socket
from collections.abc import Sequence
from typing import Any

from ..process import libc
from ..process.link import Link
from ..process.supervisor import Supervisor

_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 22, 24, 38
_SECCOMP_MODE_FILTER = 2
_CAPABILITY_VERSION_3 = 0x20080522
_NPROC_PER_NAMESPACE_SINCE = (5, 14)
"""Before this version of Linux, RLIMIT_NPROC counted all of a user's processes, and not just the sandbox's."""
_BACKLOG = 1024


def main() -> None:
    """Run as the first process of a sandbox that bubblewrap has launched. Standard input is the link to the host."""
    link = Link(0)
    with contextlib.suppress(EOFError, ConnectionError):
        become_supervisor(link, link.receive_one()).serve()


def become_supervisor(link: Link, settings: dict[str, Any], pid: int = 0) -> Supervisor:
    """Confine this process, and tell the host that the sandbox is ready. If any step fails, tell the host and exit.

    The report brings the host descriptors that can be opened only from inside: the sockets for the host's proxy to
    accept on, and the shared folder if that is mounted only in the sandbox.

    Args:
        link: The link to the host.
        settings: The host's message, from `RunningSandbox._send_settings`. Its descriptors are the cgroups to join.
        pid: This process's id as the host sees it, if the host does not know it yet.
    """
    try:
        _confine(settings, settings["descriptors"])
        opened = [socket.create_server(tuple(each), backlog=_BACKLOG).detach() for each in settings["listen"]]
        if settings["share"]:
            opened.append(os.open(settings["share"], os.O_PATH))
        supervisor = Supervisor(link, settings["total_memory_bytes"])
        link.send({"pid": pid}, opened)
        for descriptor in opened:
            os.close(descriptor)
    except BaseException as error:
        try:
            link.send({"error": str(error)})
        finally:
            os._exit(1)
    return supervisor


def _confine(settings: dict[str, Any], cgroups: Sequence[int]) -> None:
    """Apply the limits, drop every capability, load the seccomp filter, and check the result. Any failure raises."""
    for descriptor in cgroups:
        os.write(descriptor, b"0")  # Writing 0 to `cgroup.procs` moves the writer into that cgroup.
        os.close(descriptor)
    if settings["cores"] is not None:
        os.sched_setaffinity(0, settings["cores"])
    if _has_capabilities():
        _drop_capabilities()
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if settings["processes"] is not None:
        _limit_processes(settings["processes"])
    if instructions := bytes.fromhex(settings["filter"]):
        program = libc.filter_program(instructions)
        libc.call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(program), 0, 0)
    # The steps above apply only to the calling thread, so a second thread would keep its privileges.
    if os.getpid() != 1 or _has_capabilities() or len(os.listdir("/proc/self/task")) != 1:
        raise OSError("its first process is not process 1, has a second thread, or still has capabilities")
    libc.set_inspectable(False)


def _has_capabilities() -> bool:
    with open("/proc/self/status", "rb", buffering=0) as file:
        sets = [line for line in file.readall().splitlines() if line.startswith(b"Cap")]
    return not sets or any(int(line.split()[1], 16) for line in sets)


def _drop_capabilities() -> None:
    for number in itertools.count():
        try:
            libc.call("prctl", _PR_CAPBSET_DROP, number, 0, 0, 0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL means that the number is past the last capability.
                raise
            break
    libc.call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)())


def _limit_processes(count: int) -> None:
    """Limit the sandbox's processes and threads with RLIMIT_NPROC, or raise `OSError` if that would not work."""
    refusal = "Limits.processes cannot be enforced here"
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _NPROC_PER_NAMESPACE_SINCE:
        raise OSError(f"{refusal}: it needs Linux 5.14 or later.")
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    count = count if hard == resource.RLIM_INFINITY else min(count, hard)
    # Test the limit first: with a limit of 1, starting a second process must fail.
    resource.setrlimit(resource.RLIMIT_NPROC, (1, count))
    try:
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", ""], {}), 0)
    except BlockingIOError:
        resource.setrlimit(resource.RLIMIT_NPROC, (count, count))
    else:
        raise OSError(
            f"{refusal}: root is exempt from RLIMIT_NPROC, and there is no writable cgroup with the pids "
            "controller to use instead. Run your program as an ordinary user."
        )
