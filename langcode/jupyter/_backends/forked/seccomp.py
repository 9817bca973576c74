"""The system-call filter. libseccomp compiles it on the host, so the kernel's interpreter needs no library."""

from __future__ import annotations

import errno
import functools
import socket
import tempfile

from langcode.errors import SandboxError

_REFUSED = {
    "other processes' memory": "ptrace process_vm_readv process_vm_writev process_madvise kcmp pidfd_getfd",
    "keys, which no namespace separates": "add_key request_key keyctl",
    "namespaces": "unshare setns chroot pivot_root",
    "mounts": "mount umount umount2 move_mount open_tree fsopen fsconfig fsmount fspick mount_setattr",
    "frequent parts of exploits": "bpf perf_event_open userfaultfd modify_ldt uselib open_by_handle_at fanotify_init",
    "the machine": "syslog acct quotactl quotactl_fd swapon swapoff reboot iopl ioperm",
    "Linux itself": "init_module finit_module delete_module kexec_load kexec_file_load",
}
_ABSENT = ("clone3", "io_uring_setup", "io_uring_enter", "io_uring_register")
"""A filter cannot see their arguments. Libraries fall back on older calls when these seem not to exist."""
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
"""Some others, such as AF_VSOCK, reach beyond a network namespace."""
_CLONE_NEWUSER = 0x10000000
_TERMINAL_INJECTIONS = (0x5412, 0x541C)  # TIOCSTI and TIOCLINUX.


@functools.cache
def compile_filter(*, general: bool, pin_cpus: bool) -> bytes:
    """Return a BPF program. `general` is the usual list, and `pin_cpus` keeps a process on the cores that it has.

    Raises:
        SandboxError: libseccomp is not installed.
    """
    try:
        import pyseccomp as seccomp
    except (ImportError, RuntimeError, OSError) as error:
        raise SandboxError(
            f"The sandbox's system-call filter needs libseccomp ({error}). On Debian or Ubuntu: apt install "
            "libseccomp2. Sandbox(seccomp=False) goes without the filter, but Limits.cpus cannot."
        ) from error
    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def refuse(name: str, *conditions: object, code: int = errno.EPERM) -> None:
        if (
            number := seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)
        ) != -1:  # It is newer than the library.
            rules.add_rule(seccomp.ERRNO(code), number, *conditions)

    if general:
        for name in " ".join(_REFUSED.values()).split():
            refuse(name)
        refuse("clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_NEWUSER, _CLONE_NEWUSER))
        for request in _TERMINAL_INJECTIONS:
            refuse("ioctl", seccomp.Arg(1, seccomp.MASKED_EQ, 0xFFFFFFFF, request))
        for family in set(range(max(_FAMILIES))) - set(_FAMILIES):
            refuse("socket", seccomp.Arg(0, seccomp.EQ, family), code=errno.EAFNOSUPPORT)
        refuse("socket", seccomp.Arg(0, seccomp.GT, max(_FAMILIES)), code=errno.EAFNOSUPPORT)
    for name in _ABSENT:
        refuse(name, code=errno.ENOSYS)
    if pin_cpus:
        refuse("sched_setaffinity")
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
