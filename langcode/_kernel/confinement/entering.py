"""Turns a fork of a template into the first process of a new sandbox, so that nothing is imported again.

bubblewrap cannot confine a process that is already running. So the host has it run a *holder*, a tiny program that
only keeps the new namespaces alive, and the fork moves itself into the holder's namespaces.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import struct

from ..forking import descriptors
from ..forking.descriptors import OpenDescriptor
from ..forking.fork_calls import fork
from ..process import libc
from ..process.link import Link
from ..process.supervisor import Supervisor
from .confining import become_supervisor
from .mounting import NS_GET_USERNS

_CLONE_NEWPID = 0x20000000
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT, _MS_BIND = 1, 2, 4, 8, 32, 4096
_CREDENTIALS = struct.Struct("iII")
"""`struct ucred`: a process id, a user id and a group id."""
_READ_ONLY_IN_PROC = ("sys", "sysrq-trigger", "irq", "bus")
"""Root can change the whole machine through these parts of /proc, even without capabilities."""


def become_first_process(link: Link, ours: set[int], files: list[OpenDescriptor]) -> tuple[Supervisor, Link]:
    """Enter the sandbox and confine this process. If that fails, tell the host and exit.

    Args:
        link: The link on which the sandbox's settings arrive. It then becomes the supervisor's link.
        ours: Descriptors that this process opened after the fork, and so shares with no other process.
        files: The descriptors that the template's imports left open.

    Returns:
        The sandbox's supervisor, and a second link on which this process takes orders to fork kernels.
    """
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        settings = link.receive_one()
        holder, orders, *settings["descriptors"] = settings["descriptors"]
        # Through such a descriptor, a cell could reach the template's files, outside the sandbox.
        if any(file.is_on_disk for file in files):
            raise OSError("a preloaded module keeps a file open")
        pid = _enter_namespaces(holder)
        descriptors.make_private(files)
        devnull = os.open(os.devnull, os.O_RDWR)
        expected = {0, 1, 2, link.fileno(), orders, *settings["descriptors"], *ours}
        others = descriptors.list_open() - expected - {devnull} - {file.descriptor for file in files}
        if descriptors.survey(others):
            raise OSError("the template has unexpected descriptors open")
        for descriptor in (0, 1, 2):
            os.dup2(devnull, descriptor)
        os.close(devnull)
    except BaseException as error:
        try:
            link.send({"cannot_enter": str(error)})
        finally:
            os._exit(1)
    return become_supervisor(link, settings, pid), Link(orders)


def _enter_namespaces(holder: int) -> int:
    """Enter the namespaces of the process at the other end of the socket `holder`, and close that socket.

    Only a child can be in a new namespace of process ids. So this process forks and exits, and the call returns in
    the child, which is process 1 of the sandbox and still has every capability there.

    Returns:
        The child's process id, as the host sees it.
    """
    with contextlib.ExitStack() as stack:

        def close_later(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        pid = _wait_for_holder(stack.enter_context(socket.socket(fileno=holder)))
        hosts_proc = close_later(os.open("/proc", os.O_RDONLY))
        kinds = ("user", "mnt", "ipc", "uts", "net", "cgroup")
        namespaces = {kind: close_later(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)) for kind in kinds}
        # For an ordinary user, bubblewrap makes two user namespaces. It makes the mounts as root of the outer one,
        # and runs the program in the inner one. Mounting /proc needs the outer one, so the inner is entered last.
        inner_user = namespaces.pop("user")
        outer_user = close_later(fcntl.ioctl(namespaces["mnt"], NS_GET_USERNS))
        for kind in (
            "net",
            "cgroup",
        ):  # If the holder shares these with the host, entering them would be refused.
            if os.path.samestat(os.fstat(namespaces[kind]), os.stat(f"/proc/self/ns/{kind}")):
                del namespaces[kind]
        for descriptor in (outer_user, *namespaces.values()):
            libc.call("setns", descriptor, 0)
        libc.call("unshare", _CLONE_NEWPID)
        if fork():
            os._exit(0)
        _mount_proc()
        if not os.path.sameopenfile(inner_user, outer_user):
            libc.call("setns", inner_user, 0)
        os.setsid()
        return int(os.readlink("self", dir_fd=hosts_proc))


def _wait_for_holder(holder: socket.socket) -> int:
    """Return the holder's process id. It sends one byte once its mounts are complete, and Linux attaches the id."""
    data, ancillary, _, _ = holder.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
    if not data:
        raise OSError("bubblewrap ended before it had made the namespaces")
    return int(_CREDENTIALS.unpack(ancillary[0][2])[0])


def _mount_proc() -> None:
    """Mount a /proc that shows only the sandbox's processes."""
    flags = _MS_NOSUID | _MS_NODEV | _MS_NOEXEC
    libc.call("mount", b"proc", b"/proc", b"proc", flags, None)
    for name in _READ_ONLY_IN_PROC:
        if os.path.exists(path := f"/proc/{name}".encode()):
            libc.call("mount", path, path, None, _MS_BIND, None)
            libc.call("mount", None, path, None, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | flags, None)
