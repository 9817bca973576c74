"""The two seccomp filters, which tell Linux what to do with each system call that a kernel makes.

One pauses every call that may write a file, so that the write can be undone. The other refuses dangerous calls in
a sandbox. libseccomp compiles both on the host, so that the kernel's interpreter needs no library.
"""

from __future__ import annotations

import errno
import functools
import socket
import tempfile
from typing import Any, NamedTuple

from langcode._support.telemetry import log
from langcode.errors import SandboxError

_NEWER_CALLS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466}
"""Calls that write, which an old libseccomp does not know by name. Their numbers are the same on every CPU."""

_REFUSED = {
    "other processes' memory": "ptrace process_vm_readv process_vm_writev process_madvise kcmp pidfd_getfd",
    "keyrings, which no namespace separates": "add_key request_key keyctl",
    "namespaces": "unshare setns chroot pivot_root",
    "mounts": "mount umount umount2 move_mount open_tree fsopen fsconfig fsmount fspick mount_setattr",
    "often used in exploits": "bpf perf_event_open userfaultfd modify_ldt uselib open_by_handle_at fanotify_init",
    "managing the machine": "syslog acct quotactl quotactl_fd swapon swapoff reboot iopl ioperm",
    "loading code into Linux": "init_module finit_module delete_module kexec_load kexec_file_load",
}
"""The calls that a sandbox refuses, grouped by the reason."""
_REPORTED_ABSENT = ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register")
"""A filter cannot see these calls' arguments. When the calls seem not to exist, libraries use older ones."""
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
"""The families that a sandbox allows. Some others, such as AF_VSOCK, reach outside its network namespace."""
_CLONE_NEWUSER = 0x10000000
_TERMINAL_INJECTIONS = (0x5412, 0x541C)
"""TIOCSTI and TIOCLINUX, the `ioctl` requests with which a process can type into a terminal."""


class WriteFilter(NamedTuple):
    """The filter that pauses writes.

    Attributes:
        instructions: The BPF program.
        names: The name of each system call that it pauses, by number.
        seccomp_call: The number of the `seccomp` system call, with which a kernel loads the program.
    """

    instructions: bytes
    names: dict[int, str]
    seccomp_call: int


@functools.cache
def compile_write_filter() -> WriteFilter | None:
    """Return the filter that pauses writes, or None if libseccomp is missing or older than 2.5."""
    from langcode._kernel.files.watching import syscalls

    try:
        import pyseccomp as seccomp

        rules, names = seccomp.SyscallFilter(seccomp.ALLOW), {}
        rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.ALLOW)
        for name, form in syscalls.FORMS.items():
            number = _NEWER_CALLS.get(name) or seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)
            if number < 0:  # This CPU lacks the call. For example, ARM64 has `openat` but no `open`.
                continue
            names[number] = name
            if name in ("open", "openat"):
                for flag in syscalls.WRITE_FLAGS:
                    rules.add_rule(
                        seccomp.NOTIFY, number, seccomp.Arg(form.flags, seccomp.MASKED_EQ, flag, flag)
                    )
            else:
                rules.add_rule(seccomp.NOTIFY, number)
        # Writes through io_uring would bypass the filter. When it seems not to exist, libraries use plain calls.
        rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "io_uring_setup")
        return WriteFilter(_export(rules), names, seccomp.resolve_syscall(seccomp.Arch.NATIVE, "seccomp"))
    except (ImportError, RuntimeError, OSError) as error:
        log.info("Writes cannot be watched without libseccomp 2.5, so folders are scanned: %s", error)
        return None


@functools.cache
def compile_sandbox_filter(
    *, refuse_dangerous: bool, pin_cpus: bool, refuse_reserving: bool = False
) -> bytes:
    """Return the BPF program for a sandbox.

    Args:
        refuse_dangerous: Whether to refuse the calls that exploits use. This is `Sandbox.seccomp`.
        pin_cpus: Whether to stop a process from changing the set of cores that it may run on.
        refuse_reserving: Whether to refuse `fallocate`, which can fill a whole disk before anyone can notice.

    Raises:
        SandboxError: If libseccomp is not installed.
    """
    try:
        import pyseccomp as seccomp
    except (ImportError, RuntimeError, OSError) as error:
        raise SandboxError(
            f"The sandbox's system-call filter needs libseccomp ({error}). On Debian or Ubuntu: apt install "
            "libseccomp2. To do without the filter, pass Sandbox(seccomp=False) and leave out Limits.cpus."
        ) from error
    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def refuse(name: str, *conditions: object, code: int = errno.EPERM) -> None:
        number = seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)
        if number != -1:  # libseccomp gives -1 for a call that is newer than itself.
            rules.add_rule(seccomp.ERRNO(code), number, *conditions)

    if refuse_dangerous:
        for name in " ".join(_REFUSED.values()).split():
            refuse(name)
        refuse("clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_NEWUSER, _CLONE_NEWUSER))
        for request in _TERMINAL_INJECTIONS:
            refuse("ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, 0xFFFFFFFF, request))
        for family in set(range(max(_SOCKET_FAMILIES))) - set(_SOCKET_FAMILIES):
            refuse("socket", seccomp.Arg(0, seccomp.EQ, family), code=errno.EAFNOSUPPORT)
        refuse("socket", seccomp.Arg(0, seccomp.GT, max(_SOCKET_FAMILIES)), code=errno.EAFNOSUPPORT)
    for name in _REPORTED_ABSENT:
        refuse(name, code=errno.ENOSYS)
    if pin_cpus:
        refuse("sched_setaffinity")
    if (
        refuse_reserving
    ):  # Some file systems give this error too. The C library then writes the blocks instead.
        refuse("fallocate", code=errno.EOPNOTSUPP)
    return _export(rules)


def _export(rules: Any) -> bytes:
    """Return a filter's BPF program. libseccomp can write it only to a real file."""
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
