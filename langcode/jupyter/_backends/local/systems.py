"""Chooses between the code for Linux and the code for other systems.

Each is imported only after it has been chosen, since the code for Linux cannot even be imported elsewhere.
"""

import ctypes
import sys
from importlib import import_module
from typing import Any

from langcode.jupyter._backends.interface import Backend
from langcode.jupyter._backends.local.options import resolve_options
from langcode.jupyter._backends.local.process import Processes

_PR_GET_CHILD_SUBREAPER = 37


def _has_linux_calls() -> bool:
    """Whether this Linux has the system calls that forked kernels and their supervisor need."""
    if not hasattr(import_module("resource"), "prlimit"):
        return False
    # Older versions of gVisor have no subreapers, so the supervisor would never learn that a forked kernel had ended.
    return bool(ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(ctypes.c_int()), 0, 0, 0) == 0)


def local_backend(**arguments: Any) -> Backend:
    """Return a backend for this system. The arguments are those of `resolve_options`."""
    options = resolve_options(**arguments)
    if sys.platform == "linux" and _has_linux_calls():
        from langcode.jupyter._backends.forked.linux import LinuxBackend

        return LinuxBackend(options)
    from langcode.jupyter._backends.portable.standby import PortableBackend

    return PortableBackend(options)


async def host_processes() -> Processes:
    """Return the object that makes child processes on this system, for a program that must not outlive the host."""
    if sys.platform == "linux" and _has_linux_calls():
        from langcode.jupyter._backends.forked.supervisor import host_supervisor

        return await host_supervisor()
    from langcode.jupyter._backends.portable.supervising import portable_processes

    return portable_processes()
