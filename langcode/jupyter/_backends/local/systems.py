"""The one place that asks which system this is. Each system's code is imported only there."""

import ctypes
import sys
from importlib import import_module
from typing import Any

from langcode.jupyter._backends.interface import Backend
from langcode.jupyter._backends.local.options import resolve_options
from langcode.jupyter._backends.local.process import Processes

_PR_GET_CHILD_SUBREAPER = 37


def _has_linux_calls() -> bool:
    """Whether this Linux has the calls that forked kernels and their supervisor are built on."""
    if not hasattr(import_module("resource"), "prlimit"):
        return False
    # Older versions of gVisor have no subreapers, and the supervisor would never hear of a forked kernel's end.
    return bool(ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(ctypes.c_int()), 0, 0, 0) == 0)


def local_backend(**arguments: Any) -> Backend:
    """Return this system's backend. The arguments are those of `resolve_options`."""
    options = resolve_options(**arguments)
    if sys.platform == "linux" and _has_linux_calls():
        from langcode.jupyter._backends.forked.linux import LinuxBackend

        return LinuxBackend(options)
    from langcode.jupyter._backends.portable.standby import PortableBackend

    return PortableBackend(options)


async def host_processes() -> Processes:
    """Return this system's source of processes."""
    if sys.platform == "linux" and _has_linux_calls():
        from langcode.jupyter._backends.forked import linux as _backend

        return await _backend.host_processes()
    from langcode.jupyter._backends.portable import supervising as _process

    return _process.host_processes()
