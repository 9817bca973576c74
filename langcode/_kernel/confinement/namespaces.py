"""Moving a fork of a template into the namespaces that bubblewrap has made for a sandbox."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct

from ..forking.state import fork
from ..process import libc

_NS_GET_USERNS = 0xB701
_CLONE_NEWPID = 0x20000000
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT, _MS_BIND = 1, 2, 4, 8, 32, 4096
_CREDENTIALS = struct.Struct("iII")
_READ_ONLY_IN_PROC = ("sys", "sysrq-trigger", "irq", "bus")
"""Root can change the whole machine through these, even without capabilities."""


def enter(holder: int) -> int:
    """Enter the namespaces of the process at the other end of a socket, and close the socket.

    This process exits. The call returns in its child, which is process 1 there and holds every capability.

    Returns:
        The child's process id, as the host sees it.
    """
    with contextlib.ExitStack() as stack:

        def keep(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        pid = _wait_for(stack.enter_context(socket.socket(fileno=holder)))
        hosts_proc = keep(os.open("/proc", os.O_RDONLY))
        kinds = ("user", "mnt", "ipc", "uts", "net", "cgroup")
        theirs = {kind: keep(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)) for kind in kinds}
        user = theirs.pop("user")
        # For an ordinary user, bubblewrap makes the mounts as root of one user namespace, and then makes another.
        outer_user = keep(fcntl.ioctl(theirs["mnt"], _NS_GET_USERNS))
        for kind in ("net", "cgroup"):  # These may be the host's, which can be kept but not entered.
            if os.path.samestat(os.fstat(theirs[kind]), os.stat(f"/proc/self/ns/{kind}")):
                del theirs[kind]
        for descriptor in (outer_user, *theirs.values()):
            libc.call("setns", descriptor, 0)
        libc.call("unshare", _CLONE_NEWPID)
        if fork():
            os._exit(0)
        _mount_proc()
        if not os.path.sameopenfile(user, outer_user):
            libc.call("setns", user, 0)
        os.setsid()
        return int(os.readlink("self", dir_fd=hosts_proc))


def _wait_for(holder: socket.socket) -> int:
    """The holder speaks once its mounts are complete, and Linux adds its process id."""
    data, extras, _, _ = holder.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
    if not data:
        raise OSError("bubblewrap ended")
    return int(_CREDENTIALS.unpack(extras[0][2])[0])


def _mount_proc() -> None:
    flags = _MS_NOSUID | _MS_NODEV | _MS_NOEXEC
    libc.call("mount", b"proc", b"/proc", b"proc", flags, None)
    for name in _READ_ONLY_IN_PROC:
        if os.path.exists(path := f"/proc/{name}".encode()):
            libc.call("mount", path, path, None, _MS_BIND, None)
            libc.call("mount", None, path, None, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | flags, None)
